package load

import (
	"slices"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// claim takes the flights' version snapshots, and tries their locks. It returns those that follow no other flight.
//
// A lock's name holds the snapshot, so the two would take a round trip each. To
// save one it guesses the snapshot, and asks again only where the guess was wrong.
func (l *Loader[K]) claim(flights []*Flight[K], locks locks[K]) []*Flight[K] {
	l.flights.begin(flights)
	since, claimed := l.claimByGuess(flights, locks)
	if claimed {
		locks.correct(flights)
	} else {
		locks.giveUp(flights)
	}
	return l.flights.regroup(flights, since)
}

// claimByGuess reports whether results may be stored, and from when on loads will do for those who are waiting now.
func (l *Loader[K]) claimByGuess(flights []*Flight[K], locks locks[K]) (since depend.Position, ok bool) {
	tracker := l.source.Tracker
	if tracker != nil {
		since = depend.Never
	}
	if !l.source.Caching() {
		return since, false
	}
	reads := l.filler.guessSnapshots(flights)
	ops, readsHead := slices.Concat(reads, locks.try(flights)), tracker != nil && l.env.HeadKey != ""
	if readsHead {
		ops = append(ops, store.Op{Verb: store.Get, Key: l.env.HeadKey})
	}
	if l.env.Store.Apply(ops) != nil || !l.env.Trusted() {
		return since, false
	}
	l.filler.takeSnapshots(flights, ops)
	locks.learn(flights, ops[len(reads):])
	if tracker == nil {
		return since, true
	}
	var head string
	if readsHead {
		head = ops[len(ops)-1].Current
	}
	if !tracker.CatchUp(head) {
		return since, false
	}
	return tracker.Settled(), true
}
