// Package recall lets an instance keep its filters when the feed has lost events.
//
// A filter is complete as long as it hears of every new key. When Redis loses data, or
// the feed is trimmed past an instance's place, some announcements may be gone. But those
// who made them still know. So the instance suspends its filters, and asks each of
// the others to announce its recent keys again. That proves nothing in this case:
//
//  1. A job starts, inserts a row, announces it and exits.
//  2. Redis loses the announcement before anybody has read it, and all trace of the job.
//  3. Every instance that is left answers, and the filters hide the row.
//
// So each instance that joins raises a count in the journal. The filters are kept only if
// the count has not moved since a checkpoint, and all who were members then have answered.
// Otherwise, as always without a journal, they are reset.
package recall

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	// patience is how long the others have to answer. They are asked every askEvery, since
	// one that is resynchronising skips the request.
	patience = 3 * time.Second
	askEvery = 200 * time.Millisecond
	// maxCandidates bounds the views that wait to become the checkpoint.
	maxCandidates = 32
)

// Config connects a Recall to the rest of the cache.
type Config struct {
	Member  string // this instance's name in the views
	Journal fleet.Journal
	Publish func(...feed.Event) error
	// AsOf returns a time before which every event on the feed has been applied.
	AsOf         func() time.Time
	ResetFilters func()
	Tasks        *background.Group
}

// Recall asks the other instances, and answers them. It is safe for concurrent use.
type Recall struct {
	cfg       Config
	suspended atomic.Bool
	history   history

	mu         sync.Mutex // guards the fields below
	latest     checkpoint
	candidates []checkpoint
	checkpoint *checkpoint
	current    *request // nil unless suspended
}

// checkpoint is a view of the membership. Once confirmed, the filters have every key
// that was announced before it, and a later one comes from a member or from one who joined since.
type checkpoint struct {
	fleet.View
	at time.Time // just before the view
	// appliedAt is when every member was known to have applied the view, and so to have reported
	// any loss of data before it. It is confirmed when the feed has been read up to then.
	appliedAt time.Time
}

type request struct {
	name     string
	began    time.Time
	answered map[string]bool
}

// New returns one that has no checkpoint yet.
func New(cfg Config) *Recall { return &Recall{cfg: cfg} }

// Suspended reports whether the filters may lack keys.
func (r *Recall) Suspended() bool { return r.suspended.Load() }

// OnView takes each view that the heartbeat has applied, and the time at which it was asked for.
func (r *Recall) OnView(v fleet.View, asked time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest = (checkpoint{View: v, at: asked}); r.current != nil {
		return
	}
	confirmed := 0
	for i, c := range r.candidates {
		if c.appliedAt.IsZero() && v.Applied >= c.Now {
			r.candidates[i].appliedAt = time.Now()
		} else if !c.appliedAt.IsZero() && r.cfg.AsOf().After(c.appliedAt) {
			r.checkpoint, confirmed = &c, i+1
		}
	}
	r.candidates = append(r.candidates[max(confirmed, len(r.candidates)-maxCandidates):], r.latest)
}

// Begin says that announcements may have been missed. The filters are suspended or reset when it returns.
func (r *Recall) Begin() {
	req := &request{name: keytext.Random(), began: time.Now(), answered: map[string]bool{r.cfg.Member: true}}
	r.mu.Lock()
	r.candidates, r.current = nil, req
	r.suspended.Store(true)
	possible := r.checkpoint != nil && r.cfg.Journal.Usable()
	if !possible {
		r.end(false)
	}
	r.mu.Unlock()
	if possible {
		r.cfg.Tasks.Go(func() { r.pursue(req) })
	}
}

// end is called with mu held.
func (r *Recall) end(complete bool) {
	if !complete {
		r.cfg.ResetFilters()
	}
	r.current = nil
	r.suspended.Store(false)
}

// pursue asks until the request has succeeded, has failed, or is replaced by a later one.
func (r *Recall) pursue(req *request) {
	for over := false; !over && r.cfg.Tasks.Sleep(askEvery); {
		r.mu.Lock()
		from, viewIsNew, replaced := *r.checkpoint, r.latest.at.After(req.began), r.current != req
		awaited := slices.DeleteFunc(slices.Concat(from.Members, r.latest.Members), func(m string) bool { return req.answered[m] })
		r.mu.Unlock()
		if replaced {
			return
		}
		joins, counted := int64(0), false
		if len(awaited) > 0 {
			// Each measures the span on its own clock, from a moment that is at most patience later.
			_ = r.cfg.Publish(feed.WantKeys{Request: req.name, Span: time.Since(from.at) + patience, Members: awaited}) // it asks again
		} else if viewIsNew {
			joins, counted = r.cfg.Journal.Joins()
		}
		r.mu.Lock()
		if over = counted || time.Since(req.began) > patience; over && r.current == req {
			r.end(counted && joins == from.Joins)
		}
		r.mu.Unlock()
	}
}

// Hear takes any event from the feed.
func (r *Recall) Hear(e feed.Event) {
	switch e := e.(type) {
	case feed.Reset:
		if e.Extent == fleet.ResetEntries {
			r.Begin()
		}
	case feed.WantKeys:
		if slices.Contains(e.Members, r.cfg.Member) {
			r.answerSoon(e)
		}
	case feed.KeysRepeated:
		r.mu.Lock()
		defer r.mu.Unlock()
		if req := r.current; req != nil && slices.Contains(e.Requests, req.name) && time.Since(req.began) < patience {
			req.answered[e.Member] = true
		}
	}
}
