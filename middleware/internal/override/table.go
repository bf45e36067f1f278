// Package override keeps the limits that were changed while the program runs.
//
// All overrides are one value in Redis, and each instance has a copy of it. Requests keep the copy fresh, so an
// idle instance costs Redis nothing. A request that finds the copy a little old starts a check in the background. A
// request that finds it nearly a second old, as after a pause in the traffic, waits for that check. If Redis has
// lost the value, or has gone back to an older value, the check writes the copy back.
//
// Start in table.go, which keeps the copy and changes the value by compare-and-swap. set.go has the stored format.
package override

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/ratelimit"
)

const (
	// When the last check is older than checkAfter, a request starts another. Past waitAfter, it also waits for it.
	checkAfter = 400 * time.Millisecond
	waitAfter  = 900 * time.Millisecond
	// maxAttempts bounds the tries of a change that keeps losing the race against other changes.
	maxAttempts = 50
)

// ErrNotStored says that a change could not be confirmed in Redis.
var ErrNotStored = errors.New("the change was not confirmed by Redis")

// swapScript is a compare-and-swap. If the stored value's first line is ARGV[1], the script stores ARGV[2], if
// there is one, and returns 0. Otherwise it returns the stored value.
var swapScript = redisconn.NewScript(`
local stored = redis.call('GET', KEYS[1]) or ''
if string.match(stored, '^[^\n]*') ~= ARGV[1] then return stored end
if ARGV[2] then redis.call('SET', KEYS[1], ARGV[2]) end
return 0
`)

// Table is one instance's copy of the overrides, which it keeps equal to Redis's. It is safe for concurrent use.
type Table struct {
	conn    *redisconn.Shards // nil in process
	key     string
	log     *slog.Logger
	warn    sync.Once
	current atomic.Pointer[Set]

	origin    time.Time
	checkedAt atomic.Int64 // when the last check began, in nanoseconds since origin

	mu       sync.Mutex    // guards checking
	checking chan struct{} // closed when the check that is under way ends
}

// New returns a Table in Redis, or in process if conn is nil.
func New(conn *redisconn.Shards, prefix string, log *slog.Logger) *Table {
	t := &Table{conn: conn, key: prefix + ":overrides", log: log, origin: time.Now()}
	t.current.Store(newSet(0, nil))
	if conn != nil {
		<-t.check()
	}
	if t.current.Load().migrated {
		_ = t.change(storeMigration) // if this fails, the next instance to start stores the migration
	}
	return t
}

// storeMigration is an edit that changes no override, but has the migrated entries stored. Without it, each start
// would migrate the entries anew.
func storeMigration(s *Set) (*Set, error) { return s.next(s.entries), nil }

// Current returns the overrides. As long as Redis answers, they include every change from over a second ago.
// Current may wait for Redis if the instance has been idle.
func (t *Table) Current() *Set {
	if t.conn != nil {
		if age := time.Since(t.origin) - time.Duration(t.checkedAt.Load()); age > waitAfter {
			<-t.check()
		} else if age > checkAfter {
			t.check()
		}
	}
	return t.current.Load()
}

// check starts to reconcile the copy with Redis in the background, unless a check is already under way. It returns
// a channel that is closed when the check ends.
func (t *Table) check() <-chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.checking == nil {
		t.checking = make(chan struct{})
		go func() {
			began := time.Since(t.origin)
			_ = t.reconcile() // without Redis the copy stands, and the limiter says that it is degraded
			t.checkedAt.Store(int64(began))
			t.mu.Lock()
			defer t.mu.Unlock()
			close(t.checking)
			t.checking = nil
		}()
	}
	return t.checking
}

// reconcile compares the copy with the set in Redis, and replaces the older of the two with the newer.
func (t *Table) reconcile() error {
	own := t.current.Load()
	stored, err := t.swap(own, nil)
	switch {
	case stored == nil:
	case stored.revision > own.revision:
		t.adopt(stored)
	default:
		_, err = t.swap(stored, own)
	}
	return err
}

// swap stores next, unless next is nil, if Redis holds the expected set. If Redis holds another set, swap stores
// nothing and returns that set.
func (t *Table) swap(expected, next *Set) (other *Set, err error) {
	args := []any{expected.header()}
	if next != nil {
		args = append(args, next.encode())
	}
	cmd := swapScript.Cmd([]string{t.key}, args...)
	if err := t.conn.Run(swapScript, t.key, cmd); err != nil {
		return nil, err
	}
	stored, differs := cmd.Val().(string)
	if !differs {
		return nil, nil
	}
	other, err = decode(stored)
	if err != nil {
		t.warn.Do(func() { t.log.Warn("ginshield: keeping the overrides that this instance knows", "cause", err) })
	}
	return other, err
}

// adopt makes s the instance's copy, unless the copy is already as new.
func (t *Table) adopt(s *Set) {
	for {
		own := t.current.Load()
		if s.revision <= own.revision {
			return
		}
		if t.current.CompareAndSwap(own, s) {
			return
		}
	}
}

// Put overrides the limits of one caller under a rule, or of all callers if caller is "".
func (t *Table) Put(rule, caller string, limits []ratelimit.Limit) error {
	return t.change(func(s *Set) (*Set, error) {
		next := s.with(rule, caller, limits)
		if len(next.InForce()) > Max {
			return nil, fmt.Errorf("there are %d overrides, which is the most; remove one first", Max)
		}
		return next, nil
	})
}

// Remove removes the override of one caller under a rule. It reports false if there was no such override.
func (t *Table) Remove(rule, caller string) (removed bool, err error) {
	err = t.change(func(s *Set) (*Set, error) {
		removed = s.Of(rule)[caller].InForce()
		if !removed {
			return s, nil
		}
		return s.with(rule, caller, nil), nil
	})
	return removed && err == nil, err
}

// change applies edit to the latest set and stores the result. It starts again if another change was stored first.
func (t *Table) change(edit func(*Set) (*Set, error)) error {
	for range maxAttempts {
		if t.conn != nil {
			if err := t.reconcile(); err != nil {
				return fmt.Errorf("%w: %w", ErrNotStored, err)
			}
		}
		own := t.current.Load()
		next, err := edit(own)
		if err != nil || next == own {
			return err
		}
		if stored, err := t.store(own, next); stored || err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: other changes keep getting ahead of it", ErrNotStored)
}

// store replaces the set own with next. It reports false, and stores nothing, if own is no longer the latest set.
func (t *Table) store(own, next *Set) (bool, error) {
	if t.conn == nil {
		return t.current.CompareAndSwap(own, next), nil
	}
	other, err := t.swap(own, next)
	if err != nil {
		return false, fmt.Errorf("%w: %w", ErrNotStored, err)
	}
	if other == nil {
		t.adopt(next)
	}
	return other == nil, nil
}
