package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

const (
	// maxRelative is the longest expiry that memcached reads as a duration
	// rather than as a date.
	maxRelative = 30 * 24 * 60 * 60
	// The client opens a connection for each concurrent call.
	maxCalls = 16
	maxSwaps = 100
)

var errContended = errors.New("memcached: a key kept changing")

// Memcached is a Store that gets its atomicity from add and compare-and-swap.
// Expiry is rounded up to seconds, and an item's flags hold its deadline.
type Memcached struct {
	*breaker.Breaker
	client     *memcache.Client
	limit      time.Duration // of one round trip
	background bool
	calls      chan struct{}
}

// NewMemcached returns a store that waits at most the budget for a frozen server. One that
// is unreachable is no error, but a client that has none is.
func NewMemcached(client *memcache.Client, cfg redisconn.Config) (*Memcached, error) {
	probe := func(context.Context) error {
		if _, err := client.Get(cfg.Prefix + ":probe"); errors.Is(err, memcache.ErrNoServers) { // which Ping does not mind
			return err
		}
		return client.Ping()
	}
	ping := func(context.Context) error {
		_, err := client.GetMulti([]string{cfg.Prefix + ":probe"})
		return err
	}
	noServers := func(err error) bool { return errors.Is(err, memcache.ErrNoServers) }
	m := &Memcached{client: client, limit: cfg.Budget, calls: make(chan struct{}, maxCalls)}
	m.Breaker = breaker.New(breaker.Config{Server: "memcached", Budget: cfg.Budget, Logger: cfg.Logger, Connect: probe, Lasting: noServers, Ping: ping})
	if err := m.Start(); err != nil {
		return nil, fmt.Errorf("option Memcached: %w: memcache.New keeps none if one address is not a host:port that resolves", err)
	}
	return m, nil
}

// Background returns the same store, for work that no request waits for.
func (m *Memcached) Background() *Memcached {
	return &Memcached{Breaker: m.Breaker, client: m.client, limit: m.Patience(), background: true, calls: make(chan struct{}, maxCalls)}
}

// call makes one round trip.
func (m *Memcached) call(fn func() error) error {
	m.calls <- struct{}{}
	defer func() { <-m.calls }()
	if !m.background && !m.Up() {
		return breaker.ErrDown
	}
	err := m.Call(m.limit, func(context.Context) error { return fn() })
	switch {
	case err == nil || lostRace(err):
	case strings.Contains(err.Error(), "SERVER_ERROR"): // a value that is too large, or full memory
		m.Refused(err)
	default:
		m.Trip(err)
	}
	return err
}

// lostRace reports whether a key was missing, or had changed since it was read.
func lostRace(err error) bool {
	return errors.Is(err, memcache.ErrNotStored) || errors.Is(err, memcache.ErrCASConflict) || errors.Is(err, memcache.ErrCacheMiss)
}

// Read implements Store.
func (m *Memcached) Read(keys, values []string) error {
	at := 0
	for part := range slices.Chunk(slices.Clone(keys), 1000) {
		var items map[string]*memcache.Item
		if err := m.call(func() (err error) {
			items, err = m.client.GetMulti(part)
			return err
		}); err != nil {
			return err
		}
		for _, key := range part {
			values[at] = cellOf(items[key]).value
			at++
		}
	}
	return nil
}

// Apply implements Store.
func (m *Memcached) Apply(ops []Op) error {
	for i := range ops {
		if err := m.apply(&ops[i]); err != nil {
			return err
		}
	}
	return nil
}

func (m *Memcached) apply(op *Op) error {
	key := op.Key // a call that times out goes on running
	for range maxSwaps {
		var item *memcache.Item
		err := m.call(func() (err error) {
			item, err = m.client.Get(key)
			return err
		})
		if err != nil && !lostRace(err) {
			return err
		}
		old, now := cellOf(item), time.Now().UnixMilli()
		switch next := op.applyTo(old, now); {
		case next == old:
			return nil
		case item == nil:
			err = m.call(func() error { return m.client.Add(next.into(&memcache.Item{Key: key}, now)) })
		default:
			err = m.call(func() error { return m.client.CompareAndSwap(next.into(item, now)) })
		}
		if !lostRace(err) {
			return err
		}
	}
	return errContended
}

func cellOf(item *memcache.Item) cell {
	if item == nil || len(item.Value) == 0 {
		return cell{}
	}
	return cell{value: string(item.Value), deadline: int64(item.Flags) * 1000}
}

func (c cell) into(item *memcache.Item, now int64) *memcache.Item {
	item.Value, item.Flags, item.Expiration = []byte(c.value), uint32(c.deadline/1000), 0
	if c.value == "" {
		item.Expiration = 1 // no delete compares first, and twemproxy takes no negative expiry
	} else if c.deadline != 0 {
		// One second more, because memcached's clock ticks in whole seconds.
		item.Expiration = int32(min(max(c.deadline-now+999, 0)/1000+1, maxRelative))
	}
	return item
}
