package blacklist

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/blocklist"
	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	// firstRetry is the wait after a failed fetch. It doubles with each failure, up to Subscription.Every.
	firstRetry = time.Minute
	// storeTime is how long a fetch may take beyond its timeout, to store the list.
	storeTime = 30 * time.Second
)

// fetchState is how a subscription's last fetch went. It is the text of a record, in JSON.
type fetchState struct {
	// Claim is random while an instance is fetching, and else empty.
	Claim     string    `json:"claim,omitempty"`
	ChangedAt time.Time `json:"changed_at"`

	FetchedAt time.Time         `json:"fetched_at,omitzero"` // the last success
	Version   blocklist.Version `json:"version"`             // of the origin then
	List      string            `json:"list,omitempty"`      // the text of the list's record then

	Failures int    `json:"failures,omitempty"` // since then
	Error    string `json:"error,omitempty"`
}

// subscriber runs one Subscription. Its state is a record in Redis, which reaches
// every instance over the feed, so each knows without asking when a fetch is due.
// They all then try to swap that record for a claim. One succeeds, fetches, and
// swaps its claim for the result. If it dies, its claim runs out.
type subscriber struct {
	Subscription
	owner *Blacklist
	// field has a digest of the origin, so that a deploy that changes it fetches at once.
	field     string
	startedAt time.Time

	mu     sync.Mutex // guards the fields below
	record record
	state  fetchState // from record
}

func newSubscribers(owner *Blacklist, subscriptions []Subscription) (all []*subscriber, err error) {
	if len(subscriptions) > maxSources {
		return nil, fmt.Errorf("option Subscriptions: %d are more than %d", len(subscriptions), maxSources)
	}
	for _, s := range subscriptions {
		s, err = s.resolve()
		if slices.ContainsFunc(all, func(other *subscriber) bool { return other.Source == s.Source }) {
			err = errors.New("another has the same Source")
		}
		if err != nil {
			return nil, fmt.Errorf("option Subscriptions, %.80q: %w", s.Source, err)
		}
		all = append(all, &subscriber{Subscription: s, owner: owner, startedAt: time.Now(), field: fetchField + s.Source + ":" + keytext.Digest(s.URL+s.File)})
	}
	return all, nil
}

func (s *subscriber) current() (record, fetchState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record, s.state
}

// learn takes a record that is newer than the one known, or that Redis has in place of expected.
func (s *subscriber) learn(r, expected record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.version > s.record.version || s.record == expected {
		s.record, s.state = r, fetchState{}
		_ = json.Unmarshal([]byte(r.text), &s.state) // one that cannot be read is due
	}
}

// wait is how long after its last change a state is due.
func (s *subscriber) wait(state fetchState) time.Duration {
	switch {
	case state.Claim != "":
		return s.Timeout + storeTime
	case state.Failures > 0 && s.startedAt.After(state.ChangedAt): // a deploy may have mended it
		return min(firstRetry, s.Every)
	case state.Failures > 0:
		return min(firstRetry<<min(state.Failures-1, 20), s.Every)
	case !s.holds(state):
		return min(firstRetry, s.Every)
	}
	return s.Every
}

// holds reports whether the list is the one last fetched: Redis may have lost it, or an operator or another origin replaced it.
func (s *subscriber) holds(state fetchState) bool {
	return state.List != "" && s.owner.mirror.list(s.Source).record.text == state.List
}

func (s *subscriber) run(tasks *background.Group) {
	for running := true; running; running = tasks.Sleep(min(s.Every/10, time.Second)) {
		s.fetchIfDue(tasks.Context())
	}
}

func (s *subscriber) fetchIfDue(ctx context.Context) {
	known, state := s.current()
	if time.Since(state.ChangedAt) < s.wait(state) {
		return
	}
	state.Claim, state.ChangedAt = keytext.Random(), time.Now()
	claim := s.next(known, state)
	standing, err := s.swap(known, claim)
	if err != nil && s.owner.mirror.list(s.Source).set != nil {
		return // the list stands until Redis is back; an instance that has none fetches for itself
	}
	s.learn(standing, known)
	if standing != claim {
		return
	}
	err = s.fetch(ctx, &state)
	state.Claim, state.ChangedAt = "", time.Now()
	switch {
	case err == nil:
		state.FetchedAt, state.Failures, state.Error = time.Now(), 0, ""
	case ctx.Err() != nil: // this instance is closing, so it is due for another at once
		state.ChangedAt = time.Time{}
	default:
		state.Failures, state.Error = state.Failures+1, fmt.Sprintf("%.500s", err)
		s.owner.log.Warn("ginshield: a list could not be fetched, keeping the old one", "source", s.Source, "error", err)
	}
	standing, _ = s.swap(claim, s.next(claim, state))
	s.learn(standing, claim)
}

func (s *subscriber) next(previous record, state fetchState) record {
	text, _ := json.Marshal(state) // strings, numbers and present times always encode
	until := time.Now().Add(s.Every).Add(tombstoneTTL)
	return record{kind: fetched, until: until.UnixMilli(), text: string(text)}.after(previous)
}

// swap returns the record that stands, which without Redis is the new one.
func (s *subscriber) swap(expected, next record) (record, error) {
	if s.owner.syncer == nil {
		return next, nil
	}
	return s.owner.syncer.swap(s.field, expected, next)
}

// fetch imports the origin's list if it is new and sound, and notes it in state.
func (s *subscriber) fetch(ctx context.Context, state *fetchState) error {
	known := state.Version
	if !s.holds(*state) {
		known = blocklist.Version{}
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	parsed, version, err := s.origin().Fetch(ctx, known)
	if errors.Is(err, blocklist.ErrUnchanged) {
		return nil
	} else if err != nil {
		return err
	}
	set := ipset.NewSet(parsed.Networks)

	s.owner.importing.Lock()
	defer s.owner.importing.Unlock()
	if err := s.owner.checkImport(s.Source, set); err != nil {
		return err
	}
	switch old := s.owner.mirror.list(s.Source).set; {
	case old != nil && float64(set.Len()) < float64(old.Len())*(1-s.MaxShrink):
		return fmt.Errorf("the list has shrunk from %d entries to %d: if that is right, import it by hand once", old.Len(), set.Len())
	case old == nil && s.owner.syncer != nil && !s.owner.syncer.awaits(s.Source):
		s.owner.offerSet(s.Source, set)
	case old == nil || !slices.Equal(old.Chunks(), set.Chunks()):
		if err := s.owner.importSet(s.Source, set); err != nil && !errors.Is(err, ErrNotStored) {
			return err
		}
	}
	state.Version, state.List = version, s.owner.mirror.list(s.Source).record.text
	return nil
}
