package cascade

import "slices"

// Updates remembers which tables a transaction has updated. A second connection does
// not see those updates, and so could miss a row that one has brought into a cascade's
// way. The zero Updates is empty.
type Updates struct {
	changed map[string]bool
	// nulled is the tables where a foreign key has set null. That takes rows out of
	// a cascade's way, but may make them meet a statement's own condition.
	nulled map[string]bool
}

// Add notes a statement's own updates, and those that it causes.
func (u *Updates) Add(c *Cascade) {
	if u.changed == nil {
		u.changed, u.nulled = map[string]bool{}, map[string]bool{}
	}
	for _, table := range c.stmt.Tables {
		u.changed[table] = u.changed[table] || c.stmt.Updates || c.stmt.Alters
	}
	for _, a := range c.caused {
		if a.setsNull() {
			u.nulled[a.table] = true
		} else if !a.deletes {
			u.changed[a.table] = true
		}
	}
}

// Hide reports whether the updates so far may hide rows of a Traceable cascade from a second connection.
func (u *Updates) Hide(c *Cascade) bool {
	own := c.stmt.Plain.Table
	return u.changed[own] || u.nulled[own] || slices.ContainsFunc(c.caused, func(a action) bool { return u.changed[a.table] })
}
