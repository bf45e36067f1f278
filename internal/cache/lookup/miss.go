package lookup

import (
	"context"
	"errors"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// reloadPause is the time between two tries at reloading an entry that is due.
const reloadPause = 50 * time.Millisecond

// miss is what a read needs of a key that memory has not answered.
type miss[K comparable] struct {
	text     string // see namer.text
	possible bool   // some row could have the key
	entryKey string
	known    []depend.Dependency // what its entry is sure to depend on; nil until it is needed

	why load.Miss
	// lastExpiry is that of the last entry which this instance has seen under the key, or 0.
	lastExpiry int64
	counted    bool            // as a miss
	after      *load.Flight[K] // the last that the caller has waited for

	// These are still to be counted, if reasonIsDue.
	reason      Reason
	obstacle    readset.Obstacle
	reasonIsDue bool
}

// explain keeps the first reason that it is given.
func (m *miss[K]) explain(why load.Miss) {
	if m.why.Reason == load.NoEntry {
		m.why = why
	}
}

func (rd *reader[V, K]) missOf(who caller, r *keyRead[V, K]) *miss[K] {
	if r.miss == nil {
		r.miss = &miss[K]{}
		r.miss.text, r.key, r.miss.possible = rd.names.text(r.key)
		r.miss.entryKey = rd.names.entryKey(who.tenant, r.miss.text)
		r.miss.lastExpiry = rd.env.history.ExpiresAt(r.miss.entryKey)
	}
	return r.miss
}

// fromLoader answers the keys that are left, and then starts the reloads. A load that began before the caller
// did may be outdated for it. The caller then looks in memory again, and joins the next.
func (rd *reader[V, K]) fromLoader(ctx context.Context, who caller, view depend.View, reads []keyRead[V, K]) error {
	defer rd.countReasons(who, reads)
	ctx, stop := rd.env.whileWaiting(ctx, who)
	defer stop()
	if rd.source.Kind == OfPage {
		who.waiter = newWaiter()
		defer close(who.waiter.left)
	} else { // a route is known by its name
		who.profile.noteCaller()
	}
	if err := rd.screenKeys(ctx, who, view, reads); err != nil {
		return err
	}
	ticket := rd.loader.Ticket()
	for mayAwaitCommit := true; !allAnswered(reads); mayAwaitCommit = false {
		requests, places, committing := rd.requests(who, view, reads)
		if mayAwaitCommit && committing != nil {
			view.AwaitCommit(committing)
		} else if err := rd.awaitLoads(ctx, who, view, ticket, reads, requests, places); err != nil {
			return err
		}
		if view != nil && !allAnswered(reads) {
			rd.lookAgain(who, view, reads)
		}
	}
	return rd.reload(ctx, who, view, ticket, reads)
}

// screenKeys answers those that are not to be loaded.
func (rd *reader[V, K]) screenKeys(ctx context.Context, who caller, view depend.View, reads []keyRead[V, K]) error {
	for i := range reads {
		if r := &reads[i]; !r.answered() && !rd.missOf(who, r).possible {
			r.fail(FromFilter, gorm.ErrRecordNotFound)
		}
	}
	if rd.spellings == nil {
		return nil
	}
	return rd.rationSpellings(ctx, who, view, reads)
}

func (rd *reader[V, K]) lookAgain(who caller, view depend.View, reads []keyRead[V, K]) {
	for i := range reads {
		if !reads[i].answered() {
			rd.findKept(who, &reads[i])
		}
	}
	rd.fromMemory(who, view, reads, time.Now())
	rd.fromFilter(who, view, reads)
}

// requests returns one for each key without an answer, and its place among the reads. Committing
// is what one of those keys depends on, if a write to that is committing.
func (rd *reader[V, K]) requests(
	who caller, view depend.View, reads []keyRead[V, K],
) (requests []load.Request[K], places []int, committing *depend.Set) {
	for i := range reads {
		r := &reads[i]
		if r.answered() {
			continue
		}
		request, verdict := rd.request(who, view, r)
		requests, places = append(requests, request), append(places, i)
		if r.kept != nil && r.miss.why.Judgement.Verdict == depend.Committing {
			committing = &r.kept.Set
		} else if verdict == depend.Committing {
			committing = &depend.Set{Dependencies: request.Known}
		}
	}
	return requests, places, committing
}

func (rd *reader[V, K]) request(who caller, view depend.View, r *keyRead[V, K]) (load.Request[K], depend.Verdict) {
	m := rd.missOf(who, r)
	request := load.Request[K]{
		Key: r.key, Tenant: who.tenant, EntryKey: m.entryKey, KeyBytes: len(m.text),
		Lifetime: r.lifetime, After: m.after, Durable: who.warming, Spent: &who.profile.loading,
	}
	if r.kept != nil {
		request.Seen = r.kept.Loader
	}
	if view == nil {
		m.explain(load.Miss{Reason: load.Unavailable})
		return request, depend.Current
	}
	if m.known == nil {
		m.known = rd.knownOf(m.text)
	}
	start := view.Start(m.known)
	request.Known, request.Version = m.known, start.Version
	return request, start.Verdict
}

func (rd *reader[V, K]) awaitLoads(
	ctx context.Context, who caller, view depend.View, ticket load.Ticket,
	reads []keyRead[V, K], requests []load.Request[K], places []int,
) error {
	caller, atOnce := rd.forLoad(ctx, who, view), len(requests)
	if caller.Nested { // it has one slot to lend
		atOnce = rd.source.MaxBatch
	}
	for part := range slices.Chunk(requests, atOnce) {
		for _, flight := range rd.loader.Load(caller, part) {
			r := &reads[places[0]]
			places = places[1:]
			if flight == nil {
				rd.shed(who, r, load.ErrOverloaded)
			} else if err := rd.awaitFlight(ctx, who, r, flight); err != nil {
				return err
			} else {
				rd.takeOutcome(who, view, ticket, r, flight)
			}
		}
	}
	return nil
}

func (rd *reader[V, K]) awaitFlight(ctx context.Context, who caller, r *keyRead[V, K], flight *load.Flight[K]) error {
	r.miss.after = flight
	why, missed, err := flight.AwaitStore(ctx)
	if !missed {
		return err
	}
	r.miss.explain(why)
	rd.countMiss(who, r)
	return flight.Wait(ctx, who.waiter.turns())
}

func (rd *reader[V, K]) shed(who caller, r *keyRead[V, K], err error) {
	rd.counts.Load.Shed.Add(1)
	rd.countMiss(who, r)
	r.fail(FromDatabase, err)
}

// takeOutcome answers a key from its flight, unless that is too old for the caller.
func (rd *reader[V, K]) takeOutcome(who caller, view depend.View, ticket load.Ticket, r *keyRead[V, K], flight *load.Flight[K]) {
	now := time.Now().UnixMilli()
	rd.noteOutcome(who, r.miss, &flight.Outcome)
	switch e := flight.Entry; {
	case flight.Err != nil:
		r.fail(FromDatabase, flight.Err)
	case e == nil:
	case flight.Serves(ticket),
		view != nil && !flight.Uncacheable && r.lifetime.Judge(view, e, nil, now).Holds():
		rd.answerFrom(r, e)
		r.uncacheable = flight.Uncacheable
		rd.countAnswer(who, r, now)
	}
}

// reload starts the loads of entries that are due, and waits for those that the policy has it wait for.
func (rd *reader[V, K]) reload(ctx context.Context, who caller, view depend.View, ticket load.Ticket, reads []keyRead[V, K]) error {
	var requests []load.Request[K]
	var places []int
	now := time.Now().UnixMilli()
	for i := range reads {
		if r := &reads[i]; r.due && view != nil && (who.warming || r.takeTurnToReload(now)) {
			request, _ := rd.request(who, view, r)
			request.Seen, request.After = r.entry.Loader, nil
			request.Reload, request.Stale, request.Optional = true, now >= r.entry.RefreshAt, !who.warming
			requests, places = append(requests, request), append(places, i)
		}
	}
	if len(requests) == 0 {
		return nil
	}
	caller := rd.forLoad(ctx, who, view)
	nested := caller.Nested
	caller.Nested = false // a load has its answer, and does not wait
	for i, flight := range rd.loader.Load(caller, requests) {
		r := &reads[places[i]]
		reloadsItself := rd.policy.OneCallerReloads && !r.lifetime.Endless && requests[i].Stale
		if flight == nil || nested || !who.warming && !reloadsItself {
			continue
		}
		if err := flight.Wait(ctx, who.waiter.turns()); err != nil {
			return err
		}
		rd.takeReload(who, ticket, r, flight)
	}
	return nil
}

func (rd *reader[V, K]) takeReload(who caller, ticket load.Ticket, r *keyRead[V, K], flight *load.Flight[K]) {
	r.layer = FromDatabase
	staleStands := !who.warming && (r.lifetime.KeepsOnError || errors.Is(flight.Err, load.ErrOverloaded))
	if flight.Err != nil && !staleStands {
		r.fail(FromDatabase, flight.Err)
	} else if flight.Entry != nil && flight.Serves(ticket) {
		r.entry, r.uncacheable = flight.Entry, flight.Uncacheable
		r.value, r.err = rd.decode(r.entry)
	}
}

func (r *keyRead[V, K]) takeTurnToReload(now int64) bool {
	if r.kept == nil {
		return true
	}
	next := r.kept.nextReload.Load()
	return now >= next && r.kept.nextReload.CompareAndSwap(next, now+reloadPause.Milliseconds())
}
