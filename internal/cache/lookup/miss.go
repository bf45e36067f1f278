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

// miss is the further state of a key that memory has not answered, or whose entry is to be reloaded.
type miss[K comparable] struct {
	text     string              // the key as text; see namer.text
	possible bool                // false for a key that no row can have, such as NULL
	entryKey string              // the entry's key in the store
	known    []depend.Dependency // what the entry is sure to depend on; nil until it is needed

	why load.Miss // the first reason found why an entry could not answer
	// lastExpiry is the expiry time of the last entry that this instance has seen under the key, or 0.
	lastExpiry int64
	counted    bool            // the key has been counted as a miss, and must not be counted again
	after      *load.Flight[K] // the last flight that the caller has waited for

	// If reasonIsDue, countReasons has yet to count the reason and the obstacle.
	reason      Reason
	obstacle    readset.Obstacle
	reasonIsDue bool
}

// explain records why the key has missed, unless a reason has been recorded already.
func (m *miss[K]) explain(why load.Miss) {
	if m.why.Reason == load.NoEntry {
		m.why = why
	}
}

// missOf returns r.miss, and makes it on the first call. That also replaces r.key by a copy that the caller cannot
// change, since a load may outlive the call.
func (rd *reader[V, K]) missOf(who caller, r *keyRead[V, K]) *miss[K] {
	if r.miss == nil {
		r.miss = &miss[K]{}
		r.miss.text, r.key, r.miss.possible = rd.names.text(r.key)
		r.miss.entryKey = rd.names.entryKey(who.tenant, r.miss.text)
		r.miss.lastExpiry = rd.env.history.ExpiresAt(r.miss.entryKey)
	}
	return r.miss
}

// fromLoader answers the keys that memory and the filter have left, and then starts the reloads of the entries that
// are due. For the misses, it repeats these steps until every key has an answer:
//
//  1. It makes a load.Request for each key.
//  2. It gives the requests to load.Loader.Load, and waits for the flights. The loader tries the store, and then
//     calls reader.load in source.go. But if, in the first round, a write to one of the keys is committing, it
//     waits briefly for that commit instead: an entry that was loaded meanwhile would be outdated at once.
//  3. It looks in memory again for the keys that are left. A flight leaves a key unanswered if its query began
//     before this caller did, and a write has outdated the result, or the result cannot be judged. The caller
//     then joins the next flight.
func (rd *reader[V, K]) fromLoader(ctx context.Context, who caller, view depend.View, reads []keyRead[V, K]) error {
	defer rd.countReasons(who, reads)
	ctx, stop := rd.env.whileWaiting(ctx, who)
	defer stop()
	if rd.source.Kind == OfPage {
		who.waiter = newWaiter()
		defer close(who.waiter.left)
	} else {
		who.profile.noteCaller() // a page needs no call site, since its route names it
	}
	if err := rd.screenKeys(ctx, who, view, reads); err != nil {
		return err
	}
	ticket := rd.loader.Ticket()
	for mayAwaitCommit := true; !allAnswered(reads); mayAwaitCommit = false {
		requests, indexes, committing := rd.requests(who, view, reads)
		if mayAwaitCommit && committing != nil {
			view.AwaitCommit(committing)
		} else if err := rd.awaitLoads(ctx, who, view, ticket, reads, requests, indexes); err != nil {
			return err
		}
		if view != nil && !allAnswered(reads) {
			rd.lookAgain(who, view, reads)
		}
	}
	return rd.reload(ctx, who, view, ticket, reads)
}

// screenKeys answers the keys that are not to be loaded: those that no row can have, and unusual spellings that are
// past their ration. Every key that it leaves unanswered has its miss.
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

// lookAgain tries memory and the filter once more, for the keys that are still unanswered after a wait.
func (rd *reader[V, K]) lookAgain(who caller, view depend.View, reads []keyRead[V, K]) {
	for i := range reads {
		if !reads[i].answered() {
			rd.findKept(who, &reads[i])
		}
	}
	rd.fromMemory(who, view, reads, time.Now())
	rd.fromFilter(who, view, reads)
}

// requests returns a request for each key without an answer, and each such key's index in reads. If a write that
// concerns one of those keys is committing, it also returns that key's dependencies, for View.AwaitCommit.
func (rd *reader[V, K]) requests(
	who caller, view depend.View, reads []keyRead[V, K],
) (requests []load.Request[K], indexes []int, committing *depend.Set) {
	for i := range reads {
		r := &reads[i]
		if r.answered() {
			continue
		}
		request, verdict := rd.request(who, view, r)
		requests, indexes = append(requests, request), append(indexes, i)
		if r.kept != nil && r.miss.why.Judgement.Verdict == depend.Committing {
			committing = &r.kept.Set
		} else if verdict == depend.Committing {
			committing = &depend.Set{Dependencies: request.Known}
		}
	}
	return requests, indexes, committing
}

// request returns the load request for one key. The verdict says whether a write to the key is in progress.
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

// awaitLoads starts or joins a flight for each request, waits for the flights, and answers the keys that they can
// answer. Indexes gives each request's index in reads. It fails only if ctx ends.
func (rd *reader[V, K]) awaitLoads(
	ctx context.Context, who caller, view depend.View, ticket load.Ticket,
	reads []keyRead[V, K], requests []load.Request[K], indexes []int,
) error {
	caller := rd.forLoad(ctx, who, view)
	atOnce := len(requests)
	if caller.Nested { // the caller is a load, and has one slot to lend, which serves one batch
		atOnce = rd.source.MaxBatch
	}
	for part := range slices.Chunk(requests, atOnce) {
		for _, flight := range rd.loader.Load(caller, part) {
			r := &reads[indexes[0]]
			indexes = indexes[1:]
			if flight == nil {
				rd.shed(who, r, load.ErrOverloaded)
				continue
			}
			if err := rd.awaitFlight(ctx, who, r, flight); err != nil {
				return err
			}
			rd.takeOutcome(who, view, ticket, r, flight)
		}
	}
	return nil
}

// awaitFlight waits until a key's flight has ended. It counts a miss as soon as the store is known to have no
// usable entry. An entry from the store counts as a hit.
func (rd *reader[V, K]) awaitFlight(ctx context.Context, who caller, r *keyRead[V, K], flight *load.Flight[K]) error {
	r.miss.after = flight
	why, missed, err := flight.AwaitStore(ctx)
	if !missed {
		return err
	}
	r.miss.explain(why)
	rd.countMiss(who, r)
	return flight.Wait(ctx, who.waiter.workChannel())
}

// shed fails a key that is refused a load, and counts it.
func (rd *reader[V, K]) shed(who caller, r *keyRead[V, K], err error) {
	rd.counts.Load.Shed.Add(1)
	rd.countMiss(who, r)
	r.fail(FromDatabase, err)
}

// takeOutcome answers a key from its flight, which has ended. It leaves the key unanswered if the flight has no
// entry, or if the entry may lack a write that had returned before the caller began.
func (rd *reader[V, K]) takeOutcome(
	who caller, view depend.View, ticket load.Ticket, r *keyRead[V, K], flight *load.Flight[K],
) {
	now := time.Now().UnixMilli()
	rd.noteOutcome(who, r.miss, &flight.Outcome)
	if flight.Err != nil {
		r.fail(FromDatabase, flight.Err)
		return
	}
	e := flight.Entry
	if e == nil { // the caller has joined a reload, which has left the key to another instance
		return
	}
	if !flight.Serves(ticket) { // the caller came after the query began, so it must judge the entry
		canBeJudged := view != nil && !flight.Uncacheable
		if !canBeJudged || !r.lifetime.Judge(view, e, nil, now).Holds() {
			return
		}
	}
	rd.answerFrom(r, e)
	r.uncacheable = flight.Uncacheable
	rd.countAnswer(who, r, now)
}

// reload starts the loads of the entries that have been served and are due. Mostly the caller does not wait for
// them. It does wait under Warm, and under OneCallerReloads if it has started the reload of a stale entry.
func (rd *reader[V, K]) reload(
	ctx context.Context, who caller, view depend.View, ticket load.Ticket, reads []keyRead[V, K],
) error {
	var requests []load.Request[K]
	var indexes []int
	now := time.Now().UnixMilli()
	for i := range reads {
		r := &reads[i]
		if !r.due || view == nil {
			continue
		}
		if !who.warming {
			if !r.takeTurnToReload(now) {
				continue
			}
		}
		request, _ := rd.request(who, view, r)
		request.Seen = r.entry.Loader
		request.After = nil
		request.Reload = true
		request.Stale = now >= r.entry.RefreshAt
		request.Optional = !who.warming
		requests, indexes = append(requests, request), append(indexes, i)
	}
	if len(requests) == 0 {
		return nil
	}
	caller := rd.forLoad(ctx, who, view)
	nested := caller.Nested
	caller.Nested = false // a caller that is a load does not wait for reloads, so it does not lend its slot
	for i, flight := range rd.loader.Load(caller, requests) {
		r := &reads[indexes[i]]
		reloadsItself := rd.policy.OneCallerReloads && !r.lifetime.Endless && requests[i].Stale
		waits := !nested && (who.warming || reloadsItself)
		if flight == nil || !waits {
			continue
		}
		if err := flight.Wait(ctx, who.waiter.workChannel()); err != nil {
			return err
		}
		rd.takeReload(who, ticket, r, flight)
	}
	return nil
}

// takeReload replaces a key's answer by the result of a reload that the caller has waited for. If the reload was
// shed, or has failed under KeepsOnError, the old answer stands, except for Warm.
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

// takeTurnToReload reports whether this caller is to start the key's reload. For an entry in memory, one caller
// gets the turn in each reloadPause.
func (r *keyRead[V, K]) takeTurnToReload(now int64) bool {
	if r.kept == nil {
		return true
	}
	next := r.kept.nextReload.Load()
	if now < next {
		return false
	}
	return r.kept.nextReload.CompareAndSwap(next, now+reloadPause.Milliseconds())
}
