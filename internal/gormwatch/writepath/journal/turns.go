package journal

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// The instances take turns, so that the load on the database does not grow with the fleet. A
// turn is a key that expires. It only spares the database: two readers at once do no harm.
// To spare Redis too, an instance that has no rows in hand asks only at every second step.

// takeTurn returns the name of the instance whose turn it is, and the note that it has left.
func (r *reader) takeTurn(job, note string, length time.Duration) (holder, itsNote string) {
	turn := []store.Lock{{Key: r.cache.Key + ":" + job, Owner: r.name + " " + note, TTL: length}}
	if r.cache.Turns.Acquire(turn) != nil {
		return "", ""
	}
	holder, itsNote, _ = strings.Cut(turn[0].Holder, " ")
	return holder, itsNote
}

// seizeTurn is takeTurn whoever has it.
func (r *reader) seizeTurn(job, note string, length time.Duration) {
	_ = r.cache.Turns.Write(store.Item{Key: r.cache.Key + ":" + job, Value: r.name + " " + note, TTL: length}) // otherwise two may work at once
}

// surveyInTurn surveys if no other instance has lately, or if one has found something else.
func (r *reader) surveyInTurn(ctx context.Context) {
	r.surveyed = time.Now()
	known := r.state.Load().summary()
	if holder, found := r.takeTurn("survey", known, surveyEvery); holder == r.name || found != known || r.failing {
		r.survey(ctx)
		if found := r.state.Load().summary(); found != known {
			r.seizeTurn("survey", found, 2*surveyEvery)
		}
	}
}

func (r *reader) readInTurn(ctx context.Context, s *state) error {
	outages, up := r.cache.Health()
	caughtUp := r.CaughtUp(outages)
	if !up || time.Since(r.started) < r.cache.Startup || r.hasNoLookups() && (caughtUp || r.cache.Startup > 0) {
		return nil
	}
	r.rested = !r.rested && !r.cache.OwnCatalog && caughtUp && len(r.reported.ids) == 0
	if r.rested {
		return nil
	}
	holder, note := r.name, ""
	if !r.failing { // otherwise it leaves the turn to an instance that can read
		holder, note = r.takeTurn("read", "0", readEvery)
	}
	if holder == "" || holder != r.name && caughtUp {
		return nil
	}
	if outages != r.outages {
		r.outages, r.reported = outages, reported{}
	}
	if len(r.reported.ids) == 0 {
		r.after = 0
	}
	if s.dialect == sqlscan.SQLite { // its ids do commit in order, and its rows are deleted late
		reached, _ := strconv.ParseInt(note, 10, 64)
		r.after = max(r.after, reached)
	}
	whole, err := r.readAll(ctx, s)
	if whole {
		r.caughtUp.Store(outages + 1)
	}
	return err
}
