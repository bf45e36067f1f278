package journal

import (
	"context"
	"errors"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

var errRemoved = errors.New("the table has been removed")

// Write adds a change set to a transaction, and reports whether that worked. A failure leaves
// the transaction as it was. An error means that the database has rolled it back.
func (j *Journal) Write(tx gorm.ConnPool, set *invalidate.ChangeSet) (written bool, err error) {
	ctx := context.Background() // drivers end a statement by closing its connection
	if _, err := tx.ExecContext(ctx, "SAVEPOINT "+tableName); err != nil {
		return false, nil //nolint:nilerr // the transaction has failed already, and its commit will say so
	}
	failure := j.insertSet(ctx, tx, set)
	if failure != nil {
		if _, err := tx.ExecContext(ctx, "ROLLBACK TO SAVEPOINT "+tableName); err != nil {
			return false, failure
		}
	}
	_, err = tx.ExecContext(ctx, "RELEASE SAVEPOINT "+tableName)
	return failure == nil && err == nil, nil
}

func (j *Journal) insertSet(ctx context.Context, conn gorm.ConnPool, set *invalidate.ChangeSet) error {
	s := j.state.Load()
	if !s.usable {
		return errRemoved
	}
	_, err := conn.ExecContext(ctx, s.insertRow(s.nextID, changeSet, "", s.placeholder()), set.Encode())
	return err
}

// backlog is the committed changes that Keep has yet to write, merged into one.
type backlog struct {
	mu      sync.Mutex // guards the fields below
	set     *invalidate.ChangeSet
	written chan struct{} // closed when set has been tried
	running bool
}

// add returns the channel of the batch that has the set. The caller holds mu.
func (b *backlog) add(set *invalidate.ChangeSet) <-chan struct{} {
	if b.set == nil {
		b.set, b.written = &invalidate.ChangeSet{}, make(chan struct{})
	}
	b.set.Absorb(set, set.Catalog())
	return b.written
}

// Keep writes down a change that has committed without a row here, and that Redis may not have heard of.
func (j *Journal) Keep(set *invalidate.ChangeSet) {
	if !j.Usable() {
		return
	}
	b := &j.backlog
	b.mu.Lock()
	written, running := b.add(set), b.running
	b.running = true
	b.mu.Unlock()
	if !running {
		j.writes.Go(j.writeBacklog)
	}
	select {
	case <-written:
	case <-time.After(writeWait):
	}
}

func (j *Journal) writeBacklog() {
	b := &j.backlog
	for failing := false; ; {
		b.mu.Lock()
		set, written := b.set, b.written
		b.set, b.running = nil, set != nil
		b.mu.Unlock()
		if set == nil {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), startWait)
		err := j.insertSet(ctx, j.db, set)
		cancel()
		close(written)
		if err != nil && !failing {
			j.logger.Warn("ginshield: a change could be sent neither to Redis nor to the journal; it is kept in memory", "error", err)
		}
		failing = err != nil
		if failing && j.Usable() && j.writes.Sleep(writeWait) {
			b.mu.Lock()
			b.add(set)
			b.mu.Unlock()
		}
	}
}
