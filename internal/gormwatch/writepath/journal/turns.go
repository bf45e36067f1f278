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
// To spare Redis too, an instance that has no rows left to delete asks only at every second step.

// takeTurn tries to take the turn at a job, and to leave a note with it for the other instances. It returns the
// name of the instance that has the turn, and that instance's note. Both are "" if the store fails.
func (r *reader) takeTurn(job, note string, length time.Duration) (holder, itsNote string) {
	turn := []store.Lock{{Key: r.cache.Key + ":" + job, Owner: r.name + " " + note, TTL: length}}
	if r.cache.Turns.Acquire(turn) != nil {
		return "", ""
	}
	holder, itsNote, _ = strings.Cut(turn[0].Holder, " ")
	return holder, itsNote
}

// seizeTurn takes the turn at a job even if another instance has it.
func (r *reader) seizeTurn(job, note string, length time.Duration) {
	turn := store.Item{Key: r.cache.Key + ":" + job, Value: r.name + " " + note, TTL: length}
	_ = r.cache.Turns.Write(turn) // after a failure, two instances may do the job at once
}

// surveyInTurn surveys the database if no other instance has done so lately, if another instance has found a
// different state, or if the reader is failing. The turn's note is the summary of its holder's state.
func (r *reader) surveyInTurn(ctx context.Context) {
	r.surveyed = time.Now()
	known := r.state.Load().summary()
	holder, found := r.takeTurn("survey", known, surveyEvery)
	if holder == r.name || found != known || r.failing {
		r.survey(ctx)
		if found := r.state.Load().summary(); found != known {
			r.seizeTurn("survey", found, 2*surveyEvery)
		}
	}
}

// readInTurn reads the table if it is this instance's turn, or if this instance has not caught up since the last
// outage. The turn's note is the last id that its holder has read.
func (r *reader) readInTurn(ctx context.Context, s *state) error {
	outages, up := r.cache.Health()
	caughtUp := r.CaughtUp(outages)
	startingUp := time.Since(r.started) < r.cache.Startup
	if !up || startingUp || r.hasNoLookups() && (caughtUp || r.cache.Startup > 0) {
		return nil
	}
	// A failing reader does not rest, since a step without an error would count as its recovery.
	mayRest := !r.cache.OwnCatalog && caughtUp && len(r.reported.ids) == 0 && !r.failing
	r.rested = mayRest && !r.rested
	if r.rested {
		return nil
	}
	holder, note := r.name, ""
	if !r.failing { // a failing reader leaves the turn to an instance that can read
		holder, note = r.takeTurn("read", "0", readEvery)
	}
	if holder == "" || holder != r.name && caughtUp {
		return nil
	}
	if outages != r.outages {
		r.outages = outages
		r.reported = reported{}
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
