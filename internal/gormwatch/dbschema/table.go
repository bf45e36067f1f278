package dbschema

import (
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Table is a table or a view.
type Table struct {
	Schema, Name string // as the database has them
	Kind         Kind
	// Opaque says why a write can change the table's rows in ways that the SQL does not show. It is "" if no write
	// can.
	Opaque  string
	Columns map[string]Column // by name, in lower case; empty if they are not known
	Primary string            // the primary key in lower case, if it is one column that has a Class

	// Redirects is true if a trigger or a rule may run instead of a statement on the table. The database then
	// reports no affected rows.
	Redirects bool

	visible       bool // a name without a schema finds it
	transactional bool
	replaces      bool // a write may delete the rows that it conflicts with
	triggers      []trigger
	definition    *sqlscan.Body // of a view; nil if it cannot be read
	// setOnInsert and setOnUpdate are the columns that the database may set by itself, in lower case.
	setOnInsert, setOnUpdate []string
	parents                  []*Table
	children                 []*Table

	// shape holds the facts about the table that every role sees alike, and facts all the others. build ends by
	// reducing each to one digest; see Version.
	shape, facts []string
}

// Kind says on what a table's rows depend.
type Kind int

// The kinds, from the best understood to the least.
const (
	// Ordinary rows change only with writes to the table, or to its partitions, children or parents.
	Ordinary Kind = iota
	// Special rows are stored too, but the database maintains them, as those of a materialized view.
	Special
	// View rows are computed from other tables.
	View
	// Unfollowed rows depend on who asks, or change where no write can be seen.
	Unfollowed
)

// trigger is anything that runs when a table is written: a trigger, a rule, or a function in a column's default.
type trigger struct {
	inserts, updates, deletes bool
	before                    bool
	body                      sqlscan.Body
}

func (g trigger) firesOn(c sqlscan.Change) bool {
	return g.inserts && c.Inserts || g.updates && c.Updates || g.deletes && c.Deletes
}

// Partitioned reports whether the table has partitions or child tables.
func (t *Table) Partitioned() bool { return len(t.children) > 0 }
