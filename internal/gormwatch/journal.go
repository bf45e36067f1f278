package gormwatch

import (
	"database/sql"
	"errors"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// unseenCommit is how long a commit may still take after the last sign of it.
const unseenCommit = 5 * time.Second

// journal collects the changes of one transaction or lone statement.
type journal struct {
	sink Sink

	mu       sync.Mutex       // guards the fields below
	catalog  *catalog.Catalog // what set was recorded against
	set      change.Set
	written  map[string]bool // cached or not
	anything bool
}

func newJournal(sink Sink) *journal {
	return &journal{sink: sink, catalog: sink.Catalog(), written: map[string]bool{}}
}

// note remembers the tables of a write, and returns those that are cached.
func (j *journal) note(w sqlscan.Write) (cached []*catalog.Table) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.anything = j.anything || w.Anything
	for _, name := range w.Tables {
		j.written[name] = true
		if t := j.catalog.Tables[name]; t != nil {
			cached = append(cached, t)
		}
	}
	if w.Anything {
		for _, t := range j.catalog.Tables {
			cached = append(cached, t)
		}
	}
	return cached
}

func (j *journal) record(set *change.Set) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.set.Merge(set)
}

// newlyCached covers the written tables that gained a lookup since the journal
// began. Their statements were not followed, so anything in them may have changed.
func (j *journal) newlyCached() *change.Set {
	j.mu.Lock()
	defer j.mu.Unlock()
	late := &change.Set{}
	if now := j.sink.Catalog(); now != j.catalog {
		for name, t := range now.Tables {
			if (j.anything || j.written[name]) && !t.Equal(j.catalog.Tables[name]) {
				late.Anything(t)
			}
		}
	}
	return late
}

// hold is called before the commit, and its result after.
func (j *journal) hold(unseen bool) (settle func()) {
	j.record(j.newlyCached())
	release := j.sink.Hold(&j.set, unseen)
	return func() {
		_ = release(j.newlyCached()) // the sink makes good a failure; the write has succeeded
	}
}

// settleAfter settles at once after a definite answer. After a broken
// connection or a cancelled context the commit may still be on its way.
func (j *journal) settleAfter(settle func(), err error) {
	if err == nil || j.set.Empty() || errors.Is(err, sql.ErrTxDone) || !mayStillRun(err) {
		settle()
		return
	}
	j.settleWhen(settle, func() bool { return true }, unseenCommit)
}

// settleWhen settles in the background, linger after ended turns true.
func (j *journal) settleWhen(settle func(), ended func() bool, linger time.Duration) {
	j.sink.Go(func(stop <-chan struct{}) {
		sleep := func(d time.Duration) bool {
			select {
			case <-time.After(d):
				return true
			case <-stop:
				return false
			}
		}
		for pause := time.Millisecond; !ended(); pause = min(2*pause, 250*time.Millisecond) {
			if !sleep(pause) {
				return
			}
		}
		if sleep(linger) {
			settle()
		}
	})
}
