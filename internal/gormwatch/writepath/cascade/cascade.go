// Package cascade works out which cached rows a write changes through foreign
// keys, by ON DELETE and ON UPDATE actions and by TRUNCATE ... CASCADE.
//
// The database does not report those rows, and once the statement has run its own
// transaction no longer sees them. Reading them beforehand would miss some:
//
//  1. The plugin reads the children of user 7.
//  2. Another transaction adds a child and commits. A reader caches it.
//  3. The statement deletes user 7, and that child too.
//
// Locking the parent first would close the gap, but could deadlock; see package
// rowdiff. So the rows are read just after the statement, on a second connection.
// That connection still sees them as they were committed, and the statement's own
// locks keep them so. SQLite has one lock for all writers, so there the rows are read
// beforehand, under that lock.
//
// Each path of foreign keys to a cached table takes one plain SELECT. Where the rows
// cannot be read, every row of the tables within reach counts as changed.
//
// Start at Of, in this file, and then read Trace and Widen.
package cascade

import (
	"context"
	"errors"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// maxDepth and maxSelects bound a trace, since a table that refers to itself takes a SELECT for each level of its
// rows.
const maxDepth, maxSelects = 16, 64

var errUntraceable = errors.New("the cascade cannot be followed row by row")

// Statement is a write, and what is needed to follow it.
type Statement struct {
	sqlscan.Write
	Dialect sqlscan.Dialect
	GORM    *gorm.Statement
	Keys    dbschema.ForeignKeys
	Catalog *fleet.Catalog
}

// Cascade is what one statement causes through foreign keys.
type Cascade struct {
	stmt   Statement
	caused []action
}

// Of works out from the schema alone what a statement can cause. Most often that is nothing.
func Of(stmt Statement) *Cascade {
	return &Cascade{stmt, reach(stmt.Keys, actionsOf(stmt.Write)...)}
}

// Through returns the tables that a delete or an update could reach by way of the changed keys, to any depth.
func Through(changed []*dbschema.ForeignKey, all dbschema.ForeignKeys) (tables []string) {
	for _, key := range changed {
		for _, cause := range []action{{deletes: true}, {}} {
			if child, ok := cause.through(key); ok {
				for _, a := range append(reach(all, child), child) {
					tables = append(tables, a.table)
				}
			}
		}
	}
	return tables
}

// Writes describes the cascade as statements without a condition, one for each action on a table within reach,
// whether that table is cached or not.
func (c *Cascade) Writes() []sqlscan.Write {
	writes := make([]sqlscan.Write, len(c.caused))
	for i, a := range c.caused {
		writes[i] = sqlscan.Write{Tables: []string{a.table}, Plain: a.plain(), Deletes: a.deletes, Updates: !a.deletes}
	}
	return writes
}

func (c *Cascade) isCached(a action) bool { return c.stmt.Catalog.Table(a.table) != nil }

// Matters reports whether a cached table is within reach.
func (c *Cascade) Matters() bool { return slices.ContainsFunc(c.caused, c.isCached) }

// Traceable reports whether Trace can be used, which needs a condition that selects the statement's rows a second
// time.
func (c *Cascade) Traceable() bool {
	p := c.stmt.Plain
	return p != nil && p.Where.Repeatable()
}

func (c *Cascade) diff(a action) *rowdiff.Diff {
	return rowdiff.New(a.plain(), c.stmt.Catalog.Table(a.table), c.stmt.Dialect, c.stmt.GORM)
}

// Widen returns the change without reading any rows: every row of the cached tables within reach counts as changed.
func (c *Cascade) Widen() *invalidate.ChangeSet {
	var set invalidate.ChangeSet
	for _, a := range c.caused {
		if c.isCached(a) {
			set.Merge(c.diff(a).FromSQL())
		}
	}
	return &set
}

// Trace reads the rows of a Traceable cascade, and returns their change. Conn must see the rows as they were before
// the statement. After an error the change is incomplete, and the caller must use Widen.
func (c *Cascade) Trace(ctx context.Context, conn gorm.ConnPool) (*invalidate.ChangeSet, error) {
	where, args := c.stmt.Plain.Where.SQL()
	t := &tracer{Cascade: c, conn: conn, where: where, args: args}
	err := t.follow(ctx, actionsOf(c.stmt.Write))
	return &t.set, err
}

// tracer is the state of one Trace. Where and args are the statement's condition.
type tracer struct {
	*Cascade
	conn    gorm.ConnPool
	where   string
	args    []any
	selects int
	set     invalidate.ChangeSet
}

// follow records the rows that the last action on a path changes through foreign keys, depth first. A path starts
// with the statement's own action. Keys that lead to no cached table are skipped.
func (t *tracer) follow(ctx context.Context, path []action) error {
	parent := path[len(path)-1]
	for _, key := range t.stmt.Keys[parent.table] {
		child, ok := parent.through(key)
		if !ok || !t.isCached(child) && !slices.ContainsFunc(reach(t.stmt.Keys, child), t.isCached) {
			continue
		}
		if key.Hidden || len(path) > maxDepth || t.selects == maxSelects {
			return errUntraceable
		}
		longer := append(slices.Clip(path), child)
		hasRows, err := t.read(ctx, longer)
		if err == nil && hasRows {
			err = t.follow(ctx, longer)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// read records the rows at the end of a path, and reports whether there may be any. A table that is not cached is
// queried only if the path has visited it before, to find out where the cycle ends.
func (t *tracer) read(ctx context.Context, path []action) (hasRows bool, err error) {
	last := path[len(path)-1]
	table := t.stmt.Catalog.Table(last.table)
	if table == nil && !slices.ContainsFunc(path[:len(path)-1], func(a action) bool { return a.table == last.table }) {
		return true, nil
	} else if table == nil {
		table = &fleet.Table{}
	}
	t.selects++
	diff := rowdiff.New(last.plain(), table, t.stmt.Dialect, t.stmt.GORM)
	set, hasRows, err := diff.FromSelect(ctx, t.conn, t.from(path), t.args)
	t.set.Merge(set)
	return hasRows, err
}

// from returns a FROM clause for the rows at the end of a path:
//
//	(SELECT users.id FROM users WHERE <the statement's condition>) ginshield
//	JOIN posts ON ginshield.id = posts.user_id
//
// The parent's column stands on the left, because SQLite then compares by its collation, as the key does.
func (t *tracer) from(path []action) string {
	from := path[1].key.ParentSQL + " WHERE " + t.where
	for _, a := range path[1:] {
		references, matches := make([]string, len(a.key.Columns)), make([]string, len(a.key.Columns))
		for i, column := range a.key.Columns {
			reference := t.stmt.Dialect.Quote(a.key.References[i])
			references[i] = a.key.ParentSQL + "." + reference
			matches[i] = "ginshield." + reference + " = " + a.key.ChildSQL + "." + t.stmt.Dialect.Quote(column)
		}
		from = "(SELECT " + strings.Join(references, ", ") + " FROM " + from + ") ginshield" +
			" JOIN " + a.key.ChildSQL + " ON " + strings.Join(matches, " AND ")
	}
	return from
}
