// Package replay records the result of a SELECT as the driver gave it, and plays it back as *sql.Rows. GORM then
// scans those rows as it would the database's, so a cached query gives what the uncached one does, whatever it is
// scanned into.
//
// Start in result.go, where Record makes a Result and Player.Play turns it into rows again. Scans, in scans.go,
// saves GORM from scanning the same Result twice. CopyArgs, in args.go, encodes a query's arguments for its key.
package replay

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
)

// maxIdle is how many idle connections a Player keeps. They hold no resources.
const maxIdle = 1024

// Player makes a *sql.Rows or a *sql.Row out of any driver.Rows. Only database/sql can create those, so a Player is
// a pool on a small driver, whose one query takes the rows as its argument. It is safe for concurrent use.
type Player struct{ db *sql.DB }

// NewPlayer returns a Player, which must be closed.
func NewPlayer() Player {
	db := sql.OpenDB(conn{})
	db.SetMaxIdleConns(maxIdle)
	return Player{db}
}

// Close releases the Player. Rows that it has made and that are still open stay readable.
func (p Player) Close() { _ = p.db.Close() } // its connections cannot fail

// Rows returns a *sql.Rows that reads from rows. It fails only if the Player is closed, and then closes rows.
func (p Player) Rows(rows driver.Rows) (*sql.Rows, error) {
	made, err := p.db.QueryContext(context.Background(), "", rows)
	if err != nil {
		return nil, errors.Join(err, rows.Close())
	}
	return made, nil
}

// Row returns a *sql.Row for the first of rows. If err is not nil, it returns a *sql.Row that fails with err.
func (p Player) Row(rows driver.Rows, err error) *sql.Row {
	if err != nil {
		return p.db.QueryRowContext(context.Background(), "", err)
	}
	return p.db.QueryRowContext(context.Background(), "", rows)
}

// conn is the Player's driver. It serves as both the connector and the connection that database/sql requires.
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
