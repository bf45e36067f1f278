package cascade

import (
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// action is what a statement, or a foreign key on its behalf, does to some rows of a table.
type action struct {
	table     string
	key       *dbschema.ForeignKey // nil for the statement's own
	deletes   bool
	truncates bool                     // every key that refers to the table cascades
	set       map[string]sqlscan.Value // an update's assignments; nil if it may assign anything
}

// actionsOf returns a statement's own.
func actionsOf(w sqlscan.Write) (actions []action) {
	for _, table := range w.Tables {
		if w.Deletes || w.Truncates {
			actions = append(actions, action{table: table, deletes: true, truncates: w.Truncates})
		}
		if w.Updates && w.Plain != nil {
			actions = append(actions, action{table: table, set: w.Plain.Set})
		} else if w.Updates {
			actions = append(actions, action{table: table})
		}
	}
	return actions
}

// through returns what the action causes in a key's child table, if anything.
func (a action) through(key *dbschema.ForeignKey) (child action, ok bool) {
	child = action{table: key.Child, key: key}
	rule, triggered := key.OnUpdate, a.set == nil || key.Derived
	if a.deletes {
		rule = key.OnDelete
	}
	if a.truncates || a.deletes && rule == dbschema.Cascade {
		child.deletes, child.truncates = true, a.truncates
		return child, true
	}
	child.set = map[string]sqlscan.Value{}
	for i, column := range key.Columns {
		value, assigned := a.set[strings.ToLower(key.References[i])]
		if rule == dbschema.SetNull && len(key.Columns) == 1 { // of several, PostgreSQL may set only some
			value = sqlscan.Value{Origin: sqlscan.Given}
		} else if rule != dbschema.Cascade || value.Origin != sqlscan.Given {
			value = sqlscan.Value{Origin: sqlscan.Computed}
		}
		child.set[strings.ToLower(column)], triggered = value, triggered || assigned
	}
	return child, triggered && rule != dbschema.NoAction
}

// setsNull reports whether the action only takes rows away from their parent.
func (a action) setsNull() bool {
	for _, value := range a.set {
		if value.Origin != sqlscan.Given || value.Arg != nil {
			return false
		}
	}
	return !a.deletes
}

// plain returns a statement that would do the same to every row of the table.
func (a action) plain() *sqlscan.Plain {
	p := &sqlscan.Plain{Verb: sqlscan.Update, Table: a.table, TableSQL: a.key.ChildSQL, Set: a.set}
	if a.deletes {
		p.Verb = sqlscan.Delete
	}
	return p
}

// reach returns all that some actions can cause, to any depth.
func reach(keys dbschema.ForeignKeys, from ...action) (caused []action) {
	type kind struct {
		key               *dbschema.ForeignKey
		deletes, setsNull bool
	}
	seen := map[kind]bool{}
	var visit func(action)
	visit = func(a action) {
		for _, key := range keys[a.table] {
			child, ok := a.through(key)
			if k := (kind{key, child.deletes, child.setsNull()}); ok && !seen[k] {
				seen[k], caused = true, append(caused, child)
				visit(child)
			}
		}
	}
	for _, a := range from {
		visit(a)
	}
	return caused
}
