package readpath

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"
)

// This file follows a load's statements from its Begin to its End. A goroutine that the loader
// has started may outlive it, and its later statements are no longer the load's.

var errStillRunning = errors.New("the statement has not ended")

// Begin starts the time in which Running can find the load.
func (l *Load) Begin() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.outcomes = []func() error{}
	if !l.Direct {
		running.count.Add(1)
	}
}

// End ends that time. It may be called more than once.
func (l *Load) End() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLocked()
}

func (l *Load) endLocked() {
	l.outcomes = nil
	hadEnded := l.ended.Swap(true)
	if !hadEnded && !l.Direct {
		running.count.Add(-1)
	}
}

// endWithOutcomes is End, and reports whether a statement has failed or is still running.
func (l *Load) endWithOutcomes() (failed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.endLocked()
	return slices.ContainsFunc(l.outcomes, func(outcome func() error) bool {
		err := outcome()
		return err != nil && !errors.Is(err, gorm.ErrRecordNotFound)
	})
}

// unlessEnded returns nil for a load that has ended. L may be nil.
func (l *Load) unlessEnded() *Load {
	if l == nil || l.ended.Load() {
		return nil
	}
	return l
}

// expect takes a function that tells, once the loader has returned, how one of its statements has ended. That is not
// known when the statement is sent, since its rows can fail too. It reports false if the load has ended.
func (l *Load) expect(outcome func() error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.outcomes != nil {
		l.outcomes = append(l.outcomes, outcome)
	}
	return !l.ended.Load()
}

// statementOutcome is how one of GORM's calls has gone.
type statementOutcome struct {
	returned atomic.Bool // from the callback that sends the SQL
	errThen  error
	// db is where GORM adds the errors that come later. It is nil if the statement's goroutine may still be at that.
	db *gorm.DB
}

func (o *statementOutcome) noteReturn(err error) {
	o.errThen = err
	o.returned.Store(true)
}

func (o *statementOutcome) err() error {
	switch {
	case !o.returned.Load():
		return errStillRunning
	case o.db != nil:
		return o.db.Error
	}
	return o.errThen
}

// NoteFailure tells a load of a failure that is no statement's.
func NoteFailure(ctx context.Context, err error) {
	if l := cmp.Or(LoadOf(ctx), Running()); l != nil {
		l.expect(func() error { return err })
	}
}
