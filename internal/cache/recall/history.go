package recall

import (
	"strconv"
	"strings"
	"sync"
	"time"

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
	invalidate.Event
	done time.Time // zero while it is being published
}

func (a *announcement) doneOrNow() time.Time {
	if a.done.IsZero() {
		return time.Now()
	}
	return a.done
}

// Remember takes events that this instance is about to publish. Call done when it has.
func (r *Recall) Remember(events []invalidate.Event) (done func()) {
	h := &r.history
	var added []*announcement
	for _, e := range events {
		if e.Kind == invalidate.Added || e.Kind == invalidate.KeysLost || e.Kind == invalidate.Flushed && e.Scope != invalidate.DataLost {
			added = append(added, &announcement{Event: e})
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

// answerSoon takes the Scope of a WantKeys event. One that asks for more than is kept gets no answer.
func (r *Recall) answerSoon(scope string) {
	name, span, _ := strings.Cut(scope, ":")
	milliseconds, err := strconv.ParseInt(span, 10, 64)
	since := time.Now().Add(-time.Duration(milliseconds) * time.Millisecond)
	h := &r.history
	h.mu.Lock()
	answerable, first := err == nil && h.forgotten.Before(since), len(h.requests) == 0
	if answerable {
		if h.requests = append(h.requests, name); first || since.Before(h.since) {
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
	if events, requests := r.history.take(); len(requests) > 0 && r.cfg.Publish(events...) == nil {
		_ = r.cfg.Publish(invalidate.Event{Kind: invalidate.KeysRepeated, Scope: r.cfg.Member, Keys: requests}) // they ask again
	}
}

// take returns the requests that can be answered, and the announcements that they ask for, merged by scope.
func (h *history) take() (events []invalidate.Event, requests []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if requests, h.requests = h.requests, nil; !h.forgotten.Before(h.since) {
		return nil, nil
	}
	places := map[[2]string]int{}
	for _, a := range h.kept {
		if a.doneOrNow().Before(h.since) {
			continue
		}
		topic := [2]string{string(a.Kind), a.Scope}
		place, found := places[topic]
		if !found {
			place, events = len(events), append(events, invalidate.Event{Kind: a.Kind, Scope: a.Scope})
			places[topic] = place
		}
		events[place].Keys = append(events[place].Keys, a.Keys...)
	}
	return events, requests
}
