package cascade

import "slices"

// Updates remembers which tables a transaction has updated. A second connection does not see those updates, so it
// could miss a row that an update has moved into a cascade's path. The zero Updates is empty.
type Updates struct {
	changed map[string]bool
	// nulled holds the tables in which a foreign key has set a column to NULL. That takes rows out of a cascade's
	// path, but may make them meet a statement's own condition.
	nulled map[string]bool
}

// Add notes the tables that a statement updates, both by itself and through its cascade.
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
	isChanged := func(a action) bool { return u.changed[a.table] }
	return u.changed[own] || u.nulled[own] || slices.ContainsFunc(c.caused, isChanged)
}
