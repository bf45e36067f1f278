package cascade

import (
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// action is what a statement, or a foreign key on its behalf, does to some rows of a table.
type action struct {
	table     string
	key       *dbschema.ForeignKey // the key that causes the action; nil if the statement itself does
	deletes   bool
	truncates bool                     // every key that refers to the table cascades
	set       map[string]sqlscan.Value // an update's assignments; nil if it may assign anything
}

// actionsOf returns what a statement itself does that could set off a foreign key.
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

// through returns the action that a causes in the child table of key. It reports false if a does not set the key
// off.
func (a action) through(key *dbschema.ForeignKey) (child action, ok bool) {
	child = action{table: key.Child, key: key}
	triggered := a.set == nil || key.Derived
	rule := key.OnUpdate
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
		if rule == dbschema.SetNull && len(key.Columns) == 1 { // of several columns, PostgreSQL may null only some
			value = sqlscan.Value{Origin: sqlscan.Given}
		} else if rule != dbschema.Cascade || value.Origin != sqlscan.Given {
			value = sqlscan.Value{Origin: sqlscan.Computed}
		}
		child.set[strings.ToLower(column)] = value
		triggered = triggered || assigned
	}
	return child, triggered && rule != dbschema.NoAction
}

// setsNull reports whether the action only sets columns to NULL, and so only takes rows away from their parent.
func (a action) setsNull() bool {
	for _, value := range a.set {
		if value.Origin != sqlscan.Given || value.Arg != nil {
			return false
		}
	}
	return !a.deletes
}

// plain returns a statement that would do the same as the action to every row of its table.
func (a action) plain() *sqlscan.Plain {
	p := &sqlscan.Plain{Verb: sqlscan.Update, Table: a.table, TableSQL: a.key.ChildSQL, Set: a.set}
	if a.deletes {
		p.Verb = sqlscan.Delete
	}
	return p
}

// reach returns every action that the given ones can cause through foreign keys, to any depth.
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
			k := kind{key: key, deletes: child.deletes, setsNull: child.setsNull()}
			if ok && !seen[k] {
				seen[k] = true
				caused = append(caused, child)
				visit(child)
			}
		}
	}
	for _, a := range from {
		visit(a)
	}
	return caused
}
