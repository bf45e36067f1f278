// Package replay records the result of a SELECT as the driver gave it, and plays it back
// as *sql.Rows. GORM then scans those as it would the database's, so a cached query
// gives what the uncached one does, whatever it is scanned into.
package replay

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
)

// maxIdle is how many of its connections a Player keeps. They hold nothing.
const maxIdle = 1024

// Player makes database/sql's rows, which only a driver can, out of any driver.Rows.
// So it is a driver, whose one query takes the rows as its argument. It is safe for concurrent use.
type Player struct{ db *sql.DB }

// NewPlayer returns one, which must be closed.
func NewPlayer() Player {
	db := sql.OpenDB(conn{})
	db.SetMaxIdleConns(maxIdle)
	return Player{db}
}

// Close leaves open the rows that are.
func (p Player) Close() { _ = p.db.Close() } // its connections cannot fail

// Rows fails only if the Player is closed.
func (p Player) Rows(rows driver.Rows) (*sql.Rows, error) {
	made, err := p.db.QueryContext(context.Background(), "", rows)
	if err != nil {
		return nil, errors.Join(err, rows.Close())
	}
	return made, nil
}

// Row returns the first of some rows, or one that fails with err if that is not nil.
func (p Player) Row(rows driver.Rows, err error) *sql.Row {
	if err != nil {
		return p.db.QueryRowContext(context.Background(), "", err)
	}
	return p.db.QueryRowContext(context.Background(), "", rows)
}

// conn is the connector and the connection that database/sql wants on the way to rows.
type conn struct{}

func (c conn) Connect(context.Context) (driver.Conn, error) { return c, nil }

func (conn) CheckNamedValue(*driver.NamedValue) error { return nil }

func (conn) QueryContext(_ context.Context, _ string, args []driver.NamedValue) (driver.Rows, error) {
	rows, _ := args[0].Value.(driver.Rows)
	err, _ := args[0].Value.(error)
	return rows, err
}

func (conn) Driver() driver.Driver { return nil }

func (conn) Prepare(string) (driver.Stmt, error) { return nil, errors.ErrUnsupported }

func (conn) Begin() (driver.Tx, error) { return nil, errors.ErrUnsupported }

func (conn) Close() error { return nil }
