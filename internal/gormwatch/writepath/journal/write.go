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

// Write inserts a change set into the journal within tx, and reports whether that worked. If it did not and err is
// nil, tx is as it was before. An error means that the database has rolled tx back.
func (j *Journal) Write(tx gorm.ConnPool, set *invalidate.ChangeSet) (written bool, err error) {
	ctx := context.Background() // never cancelled, since drivers cancel a statement by closing its connection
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
	written chan struct{} // closed after the attempt to write set
	running bool          // writeBacklog is running
}

// add merges set into the backlog, and returns the channel that is closed after the attempt to write it. The caller
// holds mu.
func (b *backlog) add(set *invalidate.ChangeSet) <-chan struct{} {
	if b.set == nil {
		b.set, b.written = &invalidate.ChangeSet{}, make(chan struct{})
	}
	b.set.Absorb(set, set.Catalog())
	return b.written
}

// Keep journals a change that has already committed without a row in the journal, and that may not have reached
// Redis. It waits up to writeWait for the first attempt, and further attempts go on in the background.
func (j *Journal) Keep(set *invalidate.ChangeSet) {
	if !j.Usable() {
		return
	}
	b := &j.backlog
	b.mu.Lock()
	written := b.add(set)
	running := b.running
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

// writeBacklog writes the backlog until it is empty. It retries a failed write for as long as the journal is usable
// and open.
func (j *Journal) writeBacklog() {
	b := &j.backlog
	for failing := false; ; {
		b.mu.Lock()
		set, written := b.set, b.written
		b.set = nil
		b.running = set != nil
		b.mu.Unlock()
		if set == nil {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), startWait)
		err := j.insertSet(ctx, j.db, set)
		cancel()
		close(written)
		if err != nil && !failing {
			j.logger.Warn("ginshield: a change could be sent neither to Redis nor to the journal; it is kept in memory",
				"error", err)
		}
		failing = err != nil
		if !failing || !j.Usable() {
			continue
		}
		if j.writes.Sleep(writeWait) {
			b.mu.Lock()
			b.add(set)
			b.mu.Unlock()
		}
	}
}
