package rowdiff

import (
	"errors"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// traits is what sets a table apart from an ordinary one.
type traits struct {
	// redirects is true if a trigger or a rule may carry out a statement in its
	// place, as on a view. The database then counts no rows.
	redirects bool
	// partitioned is true if a select of ours could lock partitions, or child
	// tables, that the statement has no need of.
	partitioned bool
}

var errNoTraits = errors.New("the table's traits cannot be read")

// describe returns the traits of a statement's table, or all of them if it cannot tell.
func (tx Tx) describe(plain *sqlscan.Plain) traits {
	query, name := postgresTraitsSQL, plain.TableSQL
	switch tx.Dialect {
	case sqlscan.SQLite:
		query, name = sqliteTraitsSQL, plain.Table
	case sqlscan.MySQL: // its triggers cannot redirect, and it locks a partitioned table as one
		return traits{}
	}
	t, _ := tx.traits.Get(plain.TableSQL, func(traits) (traits, error) {
		rows, _ := tx.try(query, name)
		if len(rows) == 0 {
			return traits{redirects: true, partitioned: true}, errNoTraits
		}
		return traits{redirects: colkey.TextOf(rows[0][0]) != "0", partitioned: colkey.TextOf(rows[0][1]) != "0"}, nil
	})
	return t
}

var sqliteTraitsSQL = `SELECT count(*), 0 FROM sqlite_master
	WHERE type = 'trigger' AND lower(tbl_name) = ? AND (sql LIKE '%instead%' OR sql LIKE '%ignore%') AND ` + dbschema.UsersTrigger("name")
