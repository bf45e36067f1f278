package readpath

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// DeclinedError says why a Strict load has not run a query.
type DeclinedError struct{ Obstacle readset.Obstacle }

func (e DeclinedError) Error() string { return "the query cannot be cached: " + string(e.Obstacle) }

// sender describes where and how a query is sent, as far as that is needed to analyse it.
type sender struct {
	handle        *conns.Handle
	database      *monitor.Database
	access        monitor.Access
	inTransaction bool
	model         *schema.Schema // may be nil
}

// understand analyses a query by the database's current schema.
func (s sender) understand(ctx context.Context, query string, args []any) *readset.Reading {
	return s.database.Understand(ctx, readset.Statement{SQL: query, Args: args, Model: s.model}, s.access)
}

// loadConn stands in for the connection during one of a load's queries.
type loadConn struct {
	gorm.ConnPool
	sender
	load  *Load
	stray bool   // see readset.Select
	scope *Scope // the scope that has left a handler's query to the database, or nil
}

// QueryContext implements gorm.ConnPool. If the Recorder needs the keys in the result, the rows pass through a
// relay that collects them.
func (c *loadConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	rows, watch, err := c.query(ctx, query, args)
	if err != nil || watch == nil {
		return rows, err
	}
	player := replay.NewPlayer()
	defer player.Close()
	return player.Rows(watch(rows))
}

// QueryRowContext implements gorm.ConnPool. It runs the query for its rows, so that their columns can be examined.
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

// query records a query in the load, runs it, and checks its columns for secrets. The Watch is nil unless the
// Recorder needs the keys in the rows.
func (c *loadConn) query(ctx context.Context, query string, args []any) (*sql.Rows, readset.Watch, error) {
	l := c.load
	if l.Transcribe != nil {
		l.Transcribe(Sent{SQL: query, Args: args, InTransaction: c.inTransaction})
	}
	if l.OnSQL != nil {
		l.OnSQL(query)
	}
	if l.OnModel != nil && c.model != nil {
		l.OnModel(c.model)
	}
	epoch, _ := c.database.Epoch()
	began := time.Now()
	reading, watch, err := c.record(ctx, query, args)
	l.Overhead.Add(int64(time.Since(began)))
	if err != nil {
		return nil, nil, err
	}
	rows, err := c.ConnPool.QueryContext(ctx, query, args...)
	if err != nil {
		l.Uncacheable.Store(true)
		return nil, nil, err
	}
	if now, ok := c.database.Epoch(); !ok || now != epoch {
		l.Decline(readset.SessionChanged)
	}
	l.expect(func() error {
		// Rows that were closed without an error may report Canceled once their context has ended.
		if err := rows.Err(); !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	})
	if err := c.examine(query, reading, rows); err != nil {
		_ = rows.Close() // the secret is the error to report
		return nil, nil, l.fail(err)
	}
	return rows, watch, nil
}

// examine sets the load's Secret if the query names a secret, or may return one. It returns an error if the query
// selects a column of SecretColumns that the load may not select.
func (c *loadConn) examine(query string, r *readset.Reading, rows *sql.Rows) error {
	l := c.load
	if r == nil { // the load has no Tables, so findLoad has set Secret already
		return nil
	}
	names, _ := rows.Columns() // rows that have failed give nothing away
	if listed := r.FirstListed(names, l.SecretColumns); listed != "" && !l.Direct && l.Handler == nil {
		return fmt.Errorf("the loader selects %q, which is in Policy.SecretColumns: "+
			"leave it out with Select or Omit", listed)
	}
	names = r.SourceColumns(names, l.Tables)
	secrets := l.SecretColumns
	if c.scope != nil {
		secrets = slices.Concat(secrets, c.scope.SecretColumns)
	}
	if readset.LooksSecret(query+" "+strings.Join(names, " ")) || r.FirstListed(names, secrets) != "" {
		l.Secret.Store(true)
	}
	return nil
}

// record analyses a query, and tells the load what it reads. It declines the load if the query cannot be cached.
// The error is for a mistake in the policy, or for a Strict load that was declined.
func (c *loadConn) record(
	ctx context.Context, query string, args []any,
) (r *readset.Reading, watch readset.Watch, err error) {
	l := c.load
	if l.Tables == nil && len(l.SecretColumns) == 0 { // what the load reads does not matter, as for a Func
		return nil, nil, nil
	}
	r = c.understand(ctx, query, args)
	l.NoteOrdering(r.Ordering())
	if !l.Direct { // a Direct load's arguments are part of its key
		l.noteInputs(args)
	}
	if r.ReadsClock {
		l.Timed.Store(true)
	}
	if c.scope != nil && c.scope.LeavesOut(r.TableNames()) {
		l.Decline(readset.LeftOut)
	}
	var obstacle readset.Obstacle
	switch {
	case l.Tables == nil:
	case l.RecordsFor(c.handle):
		inTransaction := c.inTransaction || c.handle.HandWrittenBegin.Load()
		sel := readset.Select{Reading: r, InTransaction: inTransaction, Stray: c.stray}
		watch, obstacle, err = l.Recorder.Select(sel)
	default:
		l.noteReading(r)
		obstacle = l.obstacleIn(r)
		err = l.Reads(r.TableNames()...)
	}
	if obstacle != "" {
		l.Decline(obstacle)
	}
	if err == nil && obstacle != "" && l.Strict {
		err = DeclinedError{obstacle}
	}
	if err != nil {
		return nil, nil, l.fail(err)
	}
	return r, watch, nil
}

// obstacleIn returns why a query keeps a load that depends on its Tables alone from being cached, or "".
func (l *Load) obstacleIn(r *readset.Reading) readset.Obstacle {
	if r.Refusal.Obstacle != "" {
		return r.Refusal.Obstacle
	}
	vouched := l.HasDependsOn && readset.HasStoredTable(r.Schema, l.Tables)
	undeclared := func(table string) bool {
		return !slices.Contains(l.Tables, table) && readset.HasStoredTable(r.Schema, []string{table})
	}
	if r.Sources.Incomplete && !vouched || slices.ContainsFunc(r.Sources.Tables, undeclared) {
		return r.Indirect.Obstacle
	}
	for name, t := range r.Tables {
		if name.Name == l.Key.Table && t.Columns[l.Key.Name].Unkeyable {
			return readset.UnkeyableColumn
		}
	}
	return ""
}
