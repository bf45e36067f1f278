package dbschema

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Effects is what a statement may do that its own SQL does not show. It reaches other tables through
// triggers, rules, defaults and functions, through views, and between partitions and their parents.
type Effects struct {
	Changes []sqlscan.Change
	// Anything is true if it runs something that cannot be read.
	Anything bool
	// Fires is true if it runs a trigger or a rule of the program's, whatever that does.
	Fires bool
	// Immediate is true if it writes a table without transactions, where no rollback undoes it.
	Immediate bool
	// Settings and Temporary are as in sqlscan.Control.
	Settings, Temporary []string
}

// Beyond returns the effects of a statement, and of the changes that its own foreign keys cause.
// Those changes, and the statement's own, are followed elsewhere, and are among the Effects only if something repeats them.
func (s *Schema) Beyond(w sqlscan.Write, cascaded []sqlscan.Change) Effects {
	f := follower{Schema: s}
	for _, c := range append(w.Changes(), cascaded...) {
		f.written(c)
	}
	if len(s.active) > 0 && !w.OnlyDefines() {
		f.uses(w)
	}
	if w.Alters {
		for _, name := range s.eventTriggers {
			f.use(name, sqlscan.Call)
		}
	}
	return f.Effects
}

// Closure returns all that may follow from any write to a table, or from a call of a function.
func (s *Schema) Closure(name string) Effects {
	f := follower{Schema: s}
	f.reach(sqlscan.AnyChange(name))
	f.use(name, sqlscan.Call)
	return f.Effects
}

// follower goes from cause to effect, and visits each once.
type follower struct {
	*Schema
	Effects
	seen map[string]bool
	// replaces is true after SQLite's OR REPLACE, which holds for the writes of the triggers that it fires.
	replaces bool
}

func (f *follower) isNew(step string) bool {
	if f.seen == nil {
		f.seen = map[string]bool{}
	}
	isNew := !f.seen[step]
	f.seen[step] = true
	return isNew
}

// reach notes a change to any rows of a table, and follows it.
func (f *follower) reach(c sqlscan.Change) {
	if f.isNew(fmt.Sprint("reach", c)) {
		f.note(c)
		f.written(c)
	}
}

// note records a change, and follows the foreign keys that it sets off.
func (f *follower) note(c sqlscan.Change) {
	if !f.isNew(fmt.Sprint("note", c)) {
		return
	}
	f.Changes = append(f.Changes, c)
	for _, key := range f.Keys[c.Table] {
		assigns := slices.ContainsFunc(key.References, func(column string) bool { return c.Assigns(strings.ToLower(column)) })
		if c.Deletes && key.OnDelete == Cascade {
			f.reach(sqlscan.Change{Table: key.Child, Deletes: true})
		}
		if c.Deletes && key.OnDelete > Cascade || key.OnUpdate != NoAction && (assigns || c.Updates && key.Derived) {
			f.reach(sqlscan.Change{Table: key.Child, Updates: true, Assigned: lowered(key.Columns)})
		}
	}
}

// written follows what the tables of a change set off, other than their own foreign keys.
func (f *follower) written(c sqlscan.Change) {
	for _, t := range f.tables[c.Table] {
		f.Immediate = f.Immediate || !t.transactional
		f.fire(t, c)
		f.upwards(t, c)
		f.downwards(t, c)
		switch {
		case !c.Inserts && !c.Updates && !c.Deletes: // DDL
		case t.replaces && (c.Inserts || c.Updates):
			f.Fires = true
			f.reach(sqlscan.Change{Table: c.Table, Deletes: true})
		case t.Kind == View && t.definition == nil:
			f.Anything = true
		case t.Kind == View:
			for name := range t.definition.Names() {
				if len(f.tables[name]) > 0 {
					f.reach(sqlscan.Change{Table: name, Inserts: c.Inserts, Updates: c.Updates, Deletes: c.Deletes})
				}
			}
		}
	}
}

// ofRelative returns a change as another table of the family has it. DDL may do anything
// there, and an update may move a row from one partition to another.
func ofRelative(t *Table, c sqlscan.Change, moves bool) sqlscan.Change {
	c.Table = strings.ToLower(t.Name)
	if c.Updates && moves || !c.Inserts && !c.Updates && !c.Deletes {
		return sqlscan.AnyChange(c.Table)
	}
	if c.Assigned != nil {
		c.Assigned = slices.Concat(c.Assigned, t.setOnUpdate)
	}
	return c
}

func (f *follower) upwards(t *Table, c sqlscan.Change) {
	for _, parent := range t.parents {
		f.note(ofRelative(parent, c, false))
		f.upwards(parent, c)
	}
}

func (f *follower) downwards(t *Table, c sqlscan.Change) {
	for _, child := range t.children {
		own := ofRelative(child, c, true)
		f.note(own)
		f.fire(child, own)
		f.downwards(child, c)
		for _, other := range child.parents {
			if other != t {
				f.note(ofRelative(other, c, false))
				f.upwards(other, c)
			}
		}
	}
}

func (f *follower) fire(t *Table, c sqlscan.Change) {
	f.replaces = f.replaces || f.Dialect == sqlscan.SQLite && c.Deletes && (c.Inserts || c.Updates)
	for i, g := range t.triggers {
		if g.firesOn(c) && f.isNew(fmt.Sprintf("trigger %p %d %v", t, i, f.replaces)) {
			f.Fires = true
			f.run(&g.body, false)
		}
	}
}

func (f *follower) run(body *sqlscan.Body, readOnly bool) {
	if body == nil {
		f.Anything = f.Anything || !readOnly
		return
	}
	f.Settings, f.Temporary = append(f.Settings, body.Settings...), append(f.Temporary, body.Temporary...)
	f.uses(body.Write)
	if readOnly {
		return
	}
	f.Anything = f.Anything || body.Anything || f.leavesSight(body)
	for _, c := range body.Changes {
		c.Deletes = c.Deletes || f.replaces
		if c.Assigned != nil {
			for _, t := range f.tables[c.Table] {
				c.Assigned = slices.Concat(c.Assigned, t.setOnUpdate)
			}
		}
		f.reach(c)
	}
}

// leavesSight reports whether a body on MySQL may call a routine that is hidden from the role, or one of another database.
func (f *follower) leavesSight(body *sqlscan.Body) bool {
	return f.seesOnlySomeRoutines && f.callsUnknown(body) || len(f.Unread(body.Databases)) > 0
}

func (s *Schema) callsUnknown(body *sqlscan.Body) bool {
	return slices.ContainsFunc(body.Calls, func(name string) bool { return len(s.routines[name])+len(s.tables[name]) == 0 })
}

// uses follows the functions that some SQL calls, and the views that it reads.
func (f *follower) uses(w sqlscan.Write) {
	for name, use := range w.Names() {
		if f.active == nil || f.active[name] {
			f.use(name, use)
		}
	}
	for _, o := range f.operators {
		if (f.active == nil || f.active[o.function]) && w.HasOperator(o.text) {
			f.use(o.function, sqlscan.Call)
		}
	}
}

func (f *follower) use(name string, use sqlscan.Use) {
	for _, r := range f.routines[name] {
		called := use == sqlscan.Call || use == sqlscan.Field && r.takesRow
		if called && f.isNew(fmt.Sprintf("routine %p", r)) {
			f.run(r.body, r.readOnly)
		}
	}
	for _, t := range f.tables[name] {
		if t.definition != nil && f.isNew(fmt.Sprintf("view %p", t)) {
			f.run(t.definition, true)
		}
	}
}

// findActive finds the names that have effects, so that most statements need not be searched at all.
func (s *Schema) findActive() {
	active := map[string]bool{}
	try := func(name string) {
		f := follower{Schema: s}
		f.use(name, sqlscan.Call)
		if f.Anything || len(f.Changes)+len(f.Settings) > 0 {
			active[name] = true
		}
	}
	for name := range s.routines {
		try(name)
	}
	for name := range s.tables {
		try(name)
	}
	s.active = active
}

// OutOfSight returns those of some tables that a cascade could reach unseen by a role that SeesOnlySomeTables.
// They are the ones that it is not shown, and the ones that refer to a table that it is not shown.
func (s *Schema) OutOfSight(tables []string) (changes []sqlscan.Change) {
	f := follower{Schema: s}
	for _, name := range slices.AppendSeq(tables, maps.Keys(s.Keys)) {
		if len(s.tables[name]) == 0 {
			f.reach(sqlscan.Change{Table: name, Updates: true, Deletes: true})
		}
	}
	return f.Changes
}

func lowered(names []string) []string {
	lower := make([]string, len(names))
	for i, name := range names {
		lower[i] = strings.ToLower(name)
	}
	return lower
}
