package rowdiff

import (
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	// traitsTTL is how long a table is taken to keep its traits.
	traitsTTL = 10 * time.Second
	// maxTraits bounds the tables that are remembered, since a program may have a schema for each tenant.
	maxTraits = 1000
)

// traits is what sets a table apart from an ordinary one.
type traits struct {
	// redirects is true if a trigger or a rule may carry out a statement in its
	// place, as on a view. The database then counts no rows.
	redirects bool
	// partitioned is true if a select of ours could lock partitions, or child
	// tables, that the statement has no need of.
	partitioned bool
	until       time.Time
}

type traitsCache struct {
	mu      sync.Mutex        // guards byTable
	byTable map[string]traits // by the SQL that names it
}

func (c *traitsCache) get(table string) (traits, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.byTable[table]
	return known, time.Now().Before(known.until)
}

func (c *traitsCache) put(table string, t traits) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byTable == nil || len(c.byTable) >= maxTraits {
		c.byTable = map[string]traits{}
	}
	t.until = time.Now().Add(traitsTTL)
	c.byTable[table] = t
}

// describe returns the traits of a statement's table, or all of them if it cannot tell.
func (tx Tx) describe(plain *sqlscan.Plain) traits {
	t, known := tx.traits.get(plain.TableSQL)
	if known {
		return t
	}
	var rows [][]any
	switch tx.Dialect {
	case sqlscan.SQLite:
		rows, _ = tx.try(sqliteTraitsSQL, plain.Table)
	case sqlscan.Postgres:
		rows, _ = tx.try(postgresTraitsSQL, plain.TableSQL)
	default: // MySQL's triggers cannot redirect, and it locks a partitioned table as one
		return traits{}
	}
	if len(rows) == 0 {
		return traits{redirects: true, partitioned: true}
	}
	t = traits{redirects: textOf(rows[0][0]) != "0", partitioned: textOf(rows[0][1]) != "0"}
	tx.traits.put(plain.TableSQL, t)
	return t
}

const sqliteTraitsSQL = `SELECT count(*), 0 FROM sqlite_master
	WHERE type = 'trigger' AND lower(tbl_name) = ? AND (sql LIKE '%instead%' OR sql LIKE '%ignore%')`
