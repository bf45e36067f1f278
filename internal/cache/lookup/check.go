package lookup

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

const (
	// maxChecks bounds the checks that run in the background at once. A hit that finds no room is not checked.
	maxChecks = 4
	// checkDelay is the pause before a difference is looked at again. It outlasts the time that a near cache or a
	// trigger may take to show a write.
	checkDelay = feed.NearLag + 500*time.Millisecond
	// By default an instance checks one hit every checkEvery, starting firstCheck after the cache was opened. After
	// a slow query it pauses for restFactor times the query's duration.
	firstCheck = time.Minute
	checkEvery = time.Second
	restFactor = 20
)

// ErrWrongHit says that a cached answer differs from the database's, and that no known write explains it. It
// reaches users as it is, so it carries the public package's name.
var ErrWrongHit = errors.New("cacheaside: a cached answer differs from the database's")

// checks paces one cache's comparisons of hits with the database. It is safe for concurrent use.
type checks struct {
	running chan struct{} // a semaphore for the checks in the background
	next    atomic.Int64  // when the next check at the default pace is due, in Unix milliseconds
}

func newChecks() *checks {
	c := &checks{running: make(chan struct{}, maxChecks)}
	c.next.Store(time.Now().Add(firstCheck).UnixMilli())
	return c
}

// mayBeChecked reports whether a read has to call checkHits. At the default pace that is rare, so most hits pay
// only for this test.
func (rd *reader[V, K]) mayBeChecked(now time.Time) bool {
	rate := rd.policy.CheckRate
	return rd.env.VerifyHits || rate > 0 || rate == 0 && now.UnixMilli() >= rd.env.checks.next.Load()
}

// checkHits compares hits with the database. Under VerifyHits it compares all of them before they are returned, and
// fails on a wrong one. Otherwise it compares a sample in the background.
func (rd *reader[V, K]) checkHits(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if rd.source.Kind == OfFunc || who.warming || who.onReplica {
		return nil
	}
	for i := range reads {
		hit := &reads[i]
		if !hit.isComparable() {
			continue
		}
		if rd.env.VerifyHits {
			if err := rd.checkNow(ctx, who, *hit); err != nil {
				return err
			}
		} else if rd.takeTurnToCheck(hit) {
			rd.checkLater(ctx, who, *hit)
		}
	}
	return nil
}

// isComparable reports whether the key is a hit, whose answer does not change with the clock.
func (r *keyRead[V, K]) isComparable() bool {
	isAnswer := r.err == nil || errors.Is(r.err, gorm.ErrRecordNotFound)
	return r.answered() && r.layer != FromDatabase && isAnswer && (r.entry == nil || !r.entry.Timed)
}

// takeTurnToCheck reports whether a hit is in the sample: by chance under a CheckRate, and otherwise if it is the
// first after the next check has fallen due. In that case it sets the time of the check after this one.
func (rd *reader[V, K]) takeTurnToCheck(hit *keyRead[V, K]) bool {
	if rate := rd.policy.CheckRate; rate > 0 {
		return rand.Float64() < rate
	}
	pause := checkEvery
	if hit.entry != nil {
		pause = max(pause, restFactor*time.Duration(hit.entry.Cost))
	}
	now := time.Now()
	next := rd.env.checks.next.Load()
	if now.UnixMilli() < next {
		return false
	}
	return rd.env.checks.next.CompareAndSwap(next, now.Add(pause).UnixMilli())
}

// checkNow checks a hit while its caller waits, unless the check could not get a connection.
func (rd *reader[V, K]) checkNow(ctx context.Context, who caller, hit keyRead[V, K]) error {
	if !rd.env.Monitor.AllowsSecondConnection() && !rd.env.Monitor.Main.HasFreeConnection() {
		return nil
	}
	waiting, stop := rd.env.whileWaiting(ctx, who)
	defer stop()
	until, cancel := endingWith(rd.env.Coordinator.Tasks.Context(), waiting)
	defer cancel()
	return rd.check(until, rd.forLoad(ctx, who, nil), who.profile, hit)
}

// checkLater checks a hit in the background, unless maxChecks are running or the pool allows no second connection.
func (rd *reader[V, K]) checkLater(ctx context.Context, who caller, hit keyRead[V, K]) {
	if !rd.env.Monitor.AllowsSecondConnection() {
		return
	}
	select {
	case rd.env.checks.running <- struct{}{}:
	default:
		return
	}
	tasks := rd.env.Coordinator.Tasks
	caller := rd.forLoad(ctx, who, nil)
	caller.Nested = false                  // the check outlives the caller, and needs a slot of its own
	_, hit.key, _ = rd.names.text(hit.key) // a copy, which the caller cannot change
	tasks.Go(func() {
		defer func() { <-rd.env.checks.running }()
		_ = rd.check(tasks.Context(), caller, who.profile, hit) // check has logged a wrong hit
	})
}

// check compares a hit with the database. If the hit is wrong, it has confirm deal with that, and returns ErrWrongHit.
//
// The two also differ when a write has come in between, or when the answer changes by
// itself. So a difference counts only if, a moment later, the database says the same
// again and the cache still knows of no write that would explain it.
func (rd *reader[V, K]) check(ctx context.Context, caller load.Caller, p *profile, hit keyRead[V, K]) error {
	var served load.Result
	if hit.entry != nil {
		served.Entry = *hit.entry
	}
	served.Null = served.Null || hit.err != nil
	found := rd.loader.LoadUncached(ctx, caller, hit.key)
	askedSomethingElse := hit.entry != nil && found.Inputs != served.Inputs
	if found.Err != nil || found.Ordering == readset.Unrepeatable || askedSomethingElse {
		return nil
	}
	defer rd.counts.Checked.Add(1)
	if rd.agree(served, found, found.Ordering) || !rd.stillHolds(hit, found.Ordering) {
		return nil
	}
	select {
	case <-ctx.Done():
		return nil
	case <-time.After(checkDelay):
	}
	again := rd.loader.LoadUncached(ctx, caller, hit.key)
	if !rd.agree(found, again, found.Ordering) || !rd.stillHolds(hit, found.Ordering) {
		return nil
	}
	return rd.confirm(p, hit)
}

// stillHolds reports whether no write that the cache has seen can explain a difference from a hit.
func (rd *reader[V, K]) stillHolds(hit keyRead[V, K], ordering readset.Ordering) bool {
	view := rd.env.Coordinator.Tracker.Sync(time.Now())
	if view == nil || !rd.trusted() {
		return false
	}
	if hit.entry == nil { // the filter has answered
		p, possible := rd.probeOf(&hit)
		return possible && p.isAbsent(view)
	}
	set := hit.entry.Set
	var memo *depend.Memo
	outlivesWrites := len(rd.policy.Ignored) > 0 || rd.policy.Lifetime.MaxStale > 0
	dependsOnRowOrder := ordering == readset.AnyRows && !hit.entry.Null
	if outlivesWrites || dependsOnRowOrder { // any write to its tables may explain a difference
		for _, table := range set.Tables() {
			set.Dependencies = append(slices.Clip(set.Dependencies), depend.OnWhole(table))
		}
	} else if hit.kept != nil && hit.entry == &hit.kept.Entry {
		memo = &hit.kept.memo // with its memo, an entry can be judged after the log has forgotten older changes
	}
	return view.Judge(&set, memo, depend.AnyChange).Holds()
}

// confirm counts and logs a wrong hit, and invalidates its tables.
func (rd *reader[V, K]) confirm(p *profile, hit keyRead[V, K]) error {
	tables := slices.Clone(rd.source.Tables)
	if hit.entry != nil {
		tables = append(tables, hit.entry.Set.Tables()...)
	} else if probe, ok := rd.probeOf(&hit); ok {
		tables = append(tables, probe.filter.column.Table())
	}
	tables = slices.Compact(slices.Sorted(slices.Values(tables)))
	_ = rd.env.InvalidateTables(tables) // an invalidation that fails is sent later
	rd.counts.Differed.Add(1)
	if n := p.differed.Add(1); n&(n-1) == 0 { // the first, second, fourth and so on
		const message = "ginshield: a cached answer differs from the database's, so its tables have been " +
			"invalidated; has something written to them unseen?"
		rd.env.Loads.Logger.Error(message, "lookup", rd.source.Name, "sql", p.shape(), "tables", tables,
			"cached_as_missing", hit.err != nil, "differences", n)
	}
	return fmt.Errorf("%w: %s: %s: has something written to %s unseen?",
		ErrWrongHit, rd.source.Name, p.shape(), strings.Join(tables, " or "))
}
