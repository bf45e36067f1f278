package dbschema

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Effects is what a statement may do that its own SQL does not show. A statement reaches other tables through
// triggers, rules, defaults and functions, through views, and between partitions and their parents.
type Effects struct {
	Changes []sqlscan.Change
	// Anything is true if the statement runs code that cannot be read, and so may change any table.
	Anything bool
	// Fires is true if the statement runs one of the program's triggers or rules, whatever that does.
	Fires bool
	// Immediate is true if the statement writes a table without transactions, where no rollback undoes the write.
	Immediate bool
	// Settings and Temporary are as in sqlscan.Control.
	Settings, Temporary []string
}

// EffectsOf returns the effects of statement w and of cascaded, the changes that its foreign keys cause. The caller
// follows w's own changes and the cascaded ones, so those are among the Effects only if a trigger or the like makes
// them again.
func (s *Schema) EffectsOf(w sqlscan.Write, cascaded []sqlscan.Change) Effects {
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

// follower collects Effects by walking from each change or call to whatever that sets off. It takes each step once,
// so cycles end.
type follower struct {
	*Schema
	Effects
	seen map[string]bool
	// replaces is true after SQLite's OR REPLACE, which holds for the writes of the triggers that it fires.
	replaces bool
}

// visit marks a step as taken, and reports whether this is the first time.
func (f *follower) visit(step string) (isNew bool) {
	if f.seen == nil {
		f.seen = map[string]bool{}
	}
	isNew = !f.seen[step]
	f.seen[step] = true
	return isNew
}

// reach records a change to any rows of a table, and follows everything that the change sets off.
func (f *follower) reach(c sqlscan.Change) {
	if f.visit(fmt.Sprint("reach", c)) {
		f.note(c)
		f.written(c)
	}
}

// note records a change, and follows the foreign keys that it sets off.
func (f *follower) note(c sqlscan.Change) {
	if !f.visit(fmt.Sprint("note", c)) {
		return
	}
	f.Changes = append(f.Changes, c)
	for _, key := range f.Keys[c.Table] {
		assigns := slices.ContainsFunc(key.References, func(column string) bool {
			return c.Assigns(strings.ToLower(column))
		})
		if c.Deletes && key.OnDelete == Cascade {
			f.reach(sqlscan.Change{Table: key.Child, Deletes: true})
		}
		setOnDelete := c.Deletes && key.OnDelete > Cascade // SET NULL or SET DEFAULT
		setOnUpdate := key.OnUpdate != NoAction && (assigns || c.Updates && key.Derived)
		if setOnDelete || setOnUpdate {
			f.reach(sqlscan.Change{Table: key.Child, Updates: true, Assigned: lowered(key.Columns)})
		}
	}
}

// written follows a change into its table's triggers, parents and children, and through a view into the tables
// behind it. The table's own foreign keys are left to note.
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

// ofRelative returns what change c means for t, a parent or a child of the table that was written. DDL may do
// anything to t. So may an update if moves is true, since it can move a row from one partition to another.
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

// upwards records a change for every ancestor of t, since a parent's rows include those of its children.
func (f *follower) upwards(t *Table, c sqlscan.Change) {
	for _, parent := range t.parents {
		f.note(ofRelative(parent, c, false))
		f.upwards(parent, c)
	}
}

// downwards records a change for every descendant of t and for their other parents, and fires the descendants'
// triggers.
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

// fire follows the triggers of t that a change sets off.
func (f *follower) fire(t *Table, c sqlscan.Change) {
	f.replaces = f.replaces || f.Dialect == sqlscan.SQLite && c.Deletes && (c.Inserts || c.Updates)
	for i, g := range t.triggers {
		if !g.firesOn(c) {
			continue
		}
		if f.visit(fmt.Sprintf("trigger %p %d %v", t, i, f.replaces)) {
			f.Fires = true
			f.run(&g.body, false)
		}
	}
}

// run follows the body of a trigger, a routine or a view, which is nil if it cannot be read. A body that is
// readOnly writes nothing itself, but the functions that it calls may.
func (f *follower) run(body *sqlscan.Body, readOnly bool) {
	if body == nil {
		f.Anything = f.Anything || !readOnly
		return
	}
	f.Settings = append(f.Settings, body.Settings...)
	f.Temporary = append(f.Temporary, body.Temporary...)
	f.uses(body.Write)
	if readOnly {
		return
	}
	f.Anything = f.Anything || body.Anything || f.mayCallUnread(body)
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

// mayCallUnread reports whether a body on MySQL may call a routine that the Schema lacks, because the routine is
// hidden from the role or belongs to another database.
func (f *follower) mayCallUnread(body *sqlscan.Body) bool {
	return f.seesOnlySomeRoutines && f.callsUnknown(body) || len(f.Unread(body.Databases)) > 0
}

// callsUnknown reports whether a body calls a name that is neither a routine nor a table of the Schema.
func (s *Schema) callsUnknown(body *sqlscan.Body) bool {
	return slices.ContainsFunc(body.Calls, func(name string) bool {
		return len(s.routines[name])+len(s.tables[name]) == 0
	})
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

// use follows the routines that one use of a name calls, and the views that have the name.
func (f *follower) use(name string, use sqlscan.Use) {
	for _, r := range f.routines[name] {
		if !r.isCalledBy(use) {
			continue
		}
		if f.visit(fmt.Sprintf("routine %p", r)) {
			f.run(r.body, r.readOnly)
		}
	}
	for _, t := range f.tables[name] {
		if t.definition == nil {
			continue
		}
		if f.visit(fmt.Sprintf("view %p", t)) {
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

// HiddenCascades returns the changes that a cascade could make unseen by a role that SeesOnlySomeTables. They are
// changes to the given tables that the role is not shown, and to the tables that refer to one that it is not shown.
func (s *Schema) HiddenCascades(tables []string) (changes []sqlscan.Change) {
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
