package readpath

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"
)

// This file tracks how a load's statements end, between the load's Begin and its End. A goroutine that the loader
// has started may outlive the load, and its later statements do not belong to the load.

var errStillRunning = errors.New("the statement has not ended")

// Begin starts the load: from now on it tracks the outcomes of its statements, and Running can find it.
func (l *Load) Begin() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.outcomes = []func() error{}
	if !l.Direct {
		running.count.Add(1)
	}
}

// End ends the load, so that neither Running nor LoadOf finds it. It may be called more than once.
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

// endWithOutcomes ends the load, and reports whether one of its statements has failed or is still running.
func (l *Load) endWithOutcomes() (failed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.endLocked()
	return slices.ContainsFunc(l.outcomes, func(outcome func() error) bool {
		err := outcome()
		return err != nil && !errors.Is(err, gorm.ErrRecordNotFound)
	})
}

// unlessEnded returns the load, or nil if it has ended. The load may be nil.
func (l *Load) unlessEnded() *Load {
	if l == nil || l.ended.Load() {
		return nil
	}
	return l
}

// expect registers a function that tells, once the loader has returned, how one of its statements has ended. That
// is not known when the statement is sent, since reading its rows can fail too. It reports false if the load has
// ended.
func (l *Load) expect(outcome func() error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.outcomes != nil {
		l.outcomes = append(l.outcomes, outcome)
	}
	return !l.ended.Load()
}

// statementOutcome tells how one of GORM's calls has ended.
type statementOutcome struct {
	returned atomic.Bool // the callback that sends the SQL has returned
	errThen  error       // the call's error at that moment
	// db is where GORM adds the errors of later callbacks. It is nil for a stray statement, whose goroutine may
	// still be writing to it when the load ends.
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

// NoteFailure tells the load of ctx, or else of this goroutine, about a failure outside any statement, such as a
// transaction that could not begin. It does nothing if there is no load.
func NoteFailure(ctx context.Context, err error) {
	if l := cmp.Or(LoadOf(ctx), Running()); l != nil {
		l.expect(func() error { return err })
	}
}
