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
	// Claim is a random text while an instance is fetching, and is empty otherwise.
	Claim     string    `json:"claim,omitempty"`
	ChangedAt time.Time `json:"changed_at"`

	FetchedAt time.Time         `json:"fetched_at,omitzero"` // the last success
	Version   blocklist.Version `json:"version"`             // the origin's version at that success
	List      string            `json:"list,omitempty"`      // the text of the list's record after that success

	Failures int    `json:"failures,omitempty"` // failed fetches since that success
	Error    string `json:"error,omitempty"`
}

// subscriber runs one Subscription. Its state is a record in Redis, which reaches every instance
// over the feed, so each instance knows without asking when a fetch is due. All of them then try to
// swap that record for a claim. One instance succeeds, fetches, and swaps its claim for the result.
// If that instance dies, its claim times out, and the fetch is due again.
type subscriber struct {
	Subscription
	owner *Blacklist
	// field is the state's field in the hash of records. It includes a digest of the URL or file,
	// so that a deploy that changes either finds no state, and fetches at once.
	field     string
	startedAt time.Time

	mu     sync.Mutex // guards the fields below
	record record
	state  fetchState // decoded from record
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
		field := fetchField + s.Source + ":" + keytext.Digest(s.URL+s.File)
		all = append(all, &subscriber{Subscription: s, owner: owner, field: field, startedAt: time.Now()})
	}
	return all, nil
}

func (s *subscriber) current() (record, fetchState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record, s.state
}

// learn makes r the subscriber's record if r is newer than the known record. It also does so if the
// known record is still expected, the one that a swap has just found replaced by r in Redis.
func (s *subscriber) learn(r, expected record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.version > s.record.version || s.record == expected {
		s.record, s.state = r, fetchState{}
		_ = json.Unmarshal([]byte(r.text), &s.state) // an unreadable state stays zero, so a fetch is due
	}
}

// wait returns how long after state.ChangedAt the next fetch is due.
func (s *subscriber) wait(state fetchState) time.Duration {
	switch {
	case state.Claim != "":
		return s.Timeout + storeTime
	case state.Failures > 0 && s.startedAt.After(state.ChangedAt): // a deploy may have fixed the cause
		return min(firstRetry, s.Every)
	case state.Failures > 0:
		return min(firstRetry<<min(state.Failures-1, 20), s.Every)
	case !s.hasFetchedList(state):
		return min(firstRetry, s.Every)
	}
	return s.Every
}

// hasFetchedList reports whether the mirror's list is the one that state says was last fetched. It
// is not if Redis has lost that list, or if an operator or another origin has replaced it.
func (s *subscriber) hasFetchedList(state fetchState) bool {
	return state.List != "" && s.owner.mirror.list(s.Source).record.text == state.List
}

func (s *subscriber) run(tasks *background.Group) {
	for running := true; running; running = tasks.Sleep(min(s.Every/10, time.Second)) {
		s.fetchIfDue(tasks.Context())
	}
}

// fetchIfDue claims the fetch if one is due, and if it wins the claim, fetches and stores the outcome.
func (s *subscriber) fetchIfDue(ctx context.Context) {
	known, state := s.current()
	if time.Since(state.ChangedAt) < s.wait(state) {
		return
	}
	state.Claim = keytext.Random()
	state.ChangedAt = time.Now()
	claim := s.next(known, state)
	standing, err := s.swap(known, claim)
	if err != nil && s.owner.mirror.list(s.Source).set != nil {
		return // keep the list until Redis is back; only an instance without a list fetches for itself
	}
	s.learn(standing, known)
	if standing != claim {
		return
	}
	err = s.fetch(ctx, &state)
	state.Claim = ""
	state.ChangedAt = time.Now()
	switch {
	case err == nil:
		state.FetchedAt = time.Now()
		state.Failures, state.Error = 0, ""
	case ctx.Err() != nil: // this instance is closing, so another instance should fetch at once
		state.ChangedAt = time.Time{}
	default:
		state.Failures++
		state.Error = fmt.Sprintf("%.500s", err)
		s.owner.log.Warn("ginshield: a list could not be fetched, keeping the old one",
			"source", s.Source, "error", err)
	}
	standing, _ = s.swap(claim, s.next(claim, state))
	s.learn(standing, claim)
}

// next returns the record that holds state and follows previous.
func (s *subscriber) next(previous record, state fetchState) record {
	text, _ := json.Marshal(state) // strings, numbers and present times always encode
	until := time.Now().Add(s.Every).Add(tombstoneTTL)
	return record{kind: fetched, until: until.UnixMilli(), text: string(text)}.stampedAfter(previous)
}

// swap is syncer.swap on the subscriber's field. Without Redis it always succeeds, and returns next.
func (s *subscriber) swap(expected, next record) (record, error) {
	if s.owner.syncer == nil {
		return next, nil
	}
	return s.owner.syncer.swap(s.field, expected, next)
}

// fetch reads the origin's list, and imports it if it has changed and passes the checks. It notes
// the origin's version and the resulting list in state.
func (s *subscriber) fetch(ctx context.Context, state *fetchState) error {
	known := state.Version
	if !s.hasFetchedList(*state) {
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
	old := s.owner.mirror.list(s.Source).set
	switch {
	case old != nil && float64(set.Len()) < float64(old.Len())*(1-s.MaxShrink):
		return fmt.Errorf("the list has shrunk from %d entries to %d: if that is right, import it by hand once",
			old.Len(), set.Len())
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
