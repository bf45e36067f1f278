package gormwatch

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// SecretError says that a load's result has one of its Secret columns.
type SecretError struct{ Column string }

func (e SecretError) Error() string {
	return fmt.Sprintf("the loader selects %q, which is in Policy.SecretColumns: leave it out with Select or Omit", e.Column)
}

// through runs a query callback with a stand-in for its connection.
func through(standIn gorm.ConnPool, db *gorm.DB, next func(*gorm.DB)) {
	conn := db.Statement.ConnPool
	defer func() { db.Statement.ConnPool = conn }()
	db.Statement.ConnPool = standIn
	next(db)
}

// showing returns a query callback that shows its SQL to a load.
func (p *Plugin) showing(l *Load, stray bool, next func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) { through(&loadConn{db.Statement.ConnPool, l, p, stray}, db, next) }
}

// loadConn stands in for the connection during one of a load's queries.
type loadConn struct {
	gorm.ConnPool
	load   *Load
	plugin *Plugin
	stray  bool // see readset.Select
}

func (c *loadConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	rows, watch, err := c.query(ctx, query, args)
	if err != nil || watch == nil {
		return rows, err
	}
	player := replay.NewPlayer()
	defer player.Close()
	return player.Rows(watch(rows))
}

func (c *loadConn) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	player := replay.NewPlayer()
	defer player.Close()
	// A first row says nothing of the others' keys, so there is nothing to watch.
	rows, _, err := c.query(ctx, query, args) //nolint:rowserrcheck // query has the load check it
	if err != nil {
		return player.Row(nil, err)
	}
	return player.Row(readset.Relay(rows), nil)
}

func (c *loadConn) query(ctx context.Context, query string, args []any) (*sql.Rows, readset.Watch, error) {
	if c.load.Transcribe != nil {
		c.load.Transcribe(Sent{query, args, unprepared(unwatched(c.ConnPool)) != nil})
	}
	watch, err := c.record(ctx, query, args)
	if err != nil {
		return nil, nil, err
	}
	rows, err := c.ConnPool.QueryContext(ctx, query, args...)
	if err != nil {
		c.load.Uncacheable.Store(true)
		return nil, nil, err
	}
	c.load.expect(func() error {
		if err := rows.Err(); !errors.Is(err, context.Canceled) { // which closed rows may say once their context has ended
			return err
		}
		return nil
	})
	if secret, found := c.secretIn(rows, query); found {
		_ = rows.Close() // the secret is the error to report
		return nil, nil, c.load.fail(SecretError{secret})
	}
	return rows, watch, nil
}

func (c *loadConn) record(ctx context.Context, query string, args []any) (readset.Watch, error) {
	l, dialect := c.load, c.plugin.database.Dialect
	if !l.RecordsFor(c.plugin) {
		var tables []string
		for _, table := range sqlscan.Reads(query, dialect) {
			tables = append(tables, table.Name)
		}
		return nil, l.Reads(tables...)
	}
	conn := unwatched(c.ConnPool)
	watch, err := l.Recorder.Select(readset.Select{
		SQL: query, Args: args, Dialect: dialect, Stray: c.stray,
		InTransaction: unprepared(conn) != nil || c.plugin.handWrittenBegin.Load(),
		Describe: func(table sqlscan.Table) (*dbschema.Table, error) {
			return c.plugin.tables.Get(table, func(*dbschema.Table) (*dbschema.Table, error) {
				return dbschema.ReadTable(ctx, conn, dialect, table)
			})
		},
	})
	if err != nil {
		return nil, l.fail(err)
	}
	return watch, nil
}

// unwatched returns the connection under a statement, which stands in for it if the SQL is raw.
func unwatched(conn gorm.ConnPool) gorm.ConnPool {
	if s, isRaw := conn.(*statement); isRaw {
		return s.ConnPool
	}
	return conn
}

// secretIn finds a column of a result that has a secret's name.
func (c *loadConn) secretIn(rows *sql.Rows, query string) (name string, found bool) {
	if len(c.load.Secret) == 0 {
		return "", false
	}
	names, _ := rows.Columns() // rows that have failed give nothing away
	tables := sqlscan.Reads(query, c.plugin.database.Dialect)
	for _, name := range names {
		parts := strings.Split(strings.ToLower(name), "__") // GORM calls a joined column "Author__name"
		for i := range parts {
			column := strings.Join(parts[i:], "__")
			if slices.ContainsFunc(tables, func(t sqlscan.Table) bool { return c.load.Secret.Has(t.Name, column) }) {
				return name, true
			}
		}
	}
	return "", false
}
