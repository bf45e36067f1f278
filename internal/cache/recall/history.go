package recall

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

const (
	// maxKeys bounds the keys that an instance remembers having announced.
	maxKeys = 50_000
	// gatherFor is how long requests are collected, so that one answer serves them all.
	gatherFor = 50 * time.Millisecond
)

// history is this instance's latest announcements, and the requests for them.
type history struct {
	mu        sync.Mutex // guards all fields, and those of the announcements
	kept      []*announcement
	keys      int
	forgotten time.Time // of the last announcement that is not kept

	requests []string
	since    time.Time // the earliest that they ask for
}

type announcement struct {
	invalidate.NewKeys
	done time.Time // zero while it is being published
}

func (a *announcement) doneOrNow() time.Time {
	if a.done.IsZero() {
		return time.Now()
	}
	return a.done
}

// Remember takes events that this instance is about to publish. Call done when it has.
func (r *Recall) Remember(events []feed.Event) (done func()) {
	h := &r.history
	var added []*announcement
	for _, e := range events {
		switch e := e.(type) {
		case feed.Added:
			added = append(added, &announcement{NewKeys: e.NewKeys})
		case feed.Reset:
			if e.Extent == fleet.ResetAll { // it stands for unknown keys in every filter
				added = append(added, &announcement{NewKeys: invalidate.NewKeys{Unknown: true}})
			}
		}
	}
	if len(added) == 0 {
		return func() {}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, a := range added {
		h.kept, h.keys = append(h.kept, a), h.keys+1+len(a.Keys)
	}
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		for _, a := range added {
			a.done = time.Now()
		}
		h.trim()
	}
}

func (h *history) trim() {
	for h.keys > maxKeys && !h.kept[0].done.IsZero() {
		oldest := h.kept[0]
		if oldest.done.After(h.forgotten) {
			h.forgotten = oldest.done
		}
		h.kept[0], h.kept, h.keys = nil, h.kept[1:], h.keys-1-len(oldest.Keys)
	}
}

// answerSoon gives no answer to a request for more than is kept.
func (r *Recall) answerSoon(want feed.WantKeys) {
	since := time.Now().Add(-want.Span)
	h := &r.history
	h.mu.Lock()
	answerable, first := h.forgotten.Before(since), len(h.requests) == 0
	if answerable {
		h.requests = append(h.requests, want.Request)
		if first || since.Before(h.since) {
			h.since = since
		}
	}
	h.mu.Unlock()
	if answerable && first {
		r.cfg.Tasks.Go(r.answer)
	}
}

func (r *Recall) answer() {
	r.cfg.Tasks.Sleep(gatherFor)
	keys, requests := r.history.take()
	if len(requests) > 0 {
		events := append(feed.AddedEvents(keys...), feed.KeysRepeated{Member: r.cfg.Member, Requests: requests})
		_ = r.cfg.Publish(events...) // they ask again
	}
}

// take returns the requests that can be answered, and the keys that they ask for.
func (h *history) take() (keys []invalidate.NewKeys, requests []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	requests, h.requests = h.requests, nil
	if !h.forgotten.Before(h.since) {
		return nil, nil
	}
	merged := map[invalidate.FilterName]invalidate.NewKeys{}
	for _, a := range h.kept {
		if !a.doneOrNow().Before(h.since) {
			sum := merged[a.Filter]
			merged[a.Filter] = invalidate.NewKeys{Filter: a.Filter, Keys: append(sum.Keys, a.Keys...), Unknown: sum.Unknown || a.Unknown}
		}
	}
	return slices.Collect(maps.Values(merged)), requests
}
