package depend

import (
	"iter"
	"maps"
	"slices"
)

// maxSubjects is the most subjects (sets of rows times their aspects) that one transaction lists for one table.
// Past it, the whole table counts as changed.
const maxSubjects = 100_000

// Change says that some aspects of some sets of a table's rows have changed. The journal stores it as JSON.
type Change struct {
	Table string `json:"table"`
	// Whole is true if anything in the table may have changed. Aspects and Rows are then empty.
	Whole   bool     `json:"whole,omitempty"`
	Aspects []Aspect `json:"aspects,omitempty"`
	Rows    []Rows   `json:"rows,omitempty"`
}

// subjects yields each pair of a set of rows and an aspect, or wholeTable for a Whole change.
func (c Change) subjects() iter.Seq[subject] {
	return func(yield func(subject) bool) {
		if c.Whole && !yield(wholeTable) {
			return
		}
		for _, rows := range c.Rows {
			for _, aspect := range c.Aspects {
				if !yield(subjectOf(rows, aspect)) {
					return
				}
			}
		}
	}
}

// Changes collects a transaction's changes, in bounded memory. The zero Changes
// is empty. It is not safe for concurrent use.
type Changes struct {
	tables map[string]*tableChanges
}

// tableChanges is one table's part of a Changes.
type tableChanges struct {
	whole    bool
	subjects int
	groups   []rowsChanged
}

// rowsChanged is the sets of rows in which the same aspects have changed.
type rowsChanged struct {
	aspects []Aspect
	rows    map[Rows]bool
}

// rowsWith returns the sets of rows that are listed for exactly these aspects, or nil.
func (t *tableChanges) rowsWith(aspects []Aspect) map[Rows]bool {
	for _, group := range t.groups {
		if slices.Equal(group.aspects, aspects) {
			return group.rows
		}
	}
	return nil
}

// Add records a change.
func (cs *Changes) Add(c Change) {
	if len(c.Rows) == 0 && !c.Whole {
		return
	}
	if cs.tables == nil {
		cs.tables = map[string]*tableChanges{}
	}
	t := cs.tables[c.Table]
	if t == nil {
		t = &tableChanges{}
		cs.tables[c.Table] = t
	}
	if !c.Whole && !t.whole {
		t.list(c)
	}
	if c.Whole || t.subjects > maxSubjects {
		*t = tableChanges{whole: true}
	}
}

func (t *tableChanges) list(c Change) {
	listed := t.rowsWith(c.Aspects)
	if listed == nil {
		listed = map[Rows]bool{}
		t.groups = append(t.groups, rowsChanged{c.Aspects, listed})
	}
	before := len(listed)
	for _, rows := range c.Rows {
		listed[rows] = true
	}
	t.subjects += (len(listed) - before) * len(c.Aspects)
}

// Has reports whether all of a change has been recorded.
func (cs *Changes) Has(c Change) bool {
	t := cs.tables[c.Table]
	switch {
	case t == nil:
		return false
	case t.whole || c.Whole:
		return t.whole
	}
	listed := t.rowsWith(c.Aspects)
	return !slices.ContainsFunc(c.Rows, func(rows Rows) bool { return !listed[rows] })
}

// Empty reports whether nothing was recorded.
func (cs *Changes) Empty() bool { return len(cs.tables) == 0 }

// Tables yields the names of the tables that have changes.
func (cs *Changes) Tables() iter.Seq[string] { return maps.Keys(cs.tables) }

// All returns a copy of the changes.
func (cs *Changes) All() (all []Change) {
	for name, t := range cs.tables {
		if t.whole {
			all = append(all, Change{Table: name, Whole: true})
		}
		for _, group := range t.groups {
			rows := slices.AppendSeq(make([]Rows, 0, len(group.rows)), maps.Keys(group.rows))
			all = append(all, Change{Table: name, Aspects: group.aspects, Rows: rows})
		}
	}
	return all
}
