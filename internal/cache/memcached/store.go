// Package memcached keeps the cache's entries in memcached. Beside Redis that is all, and store.go does it.
// Without Redis there is no feed, and Versions stands in for it.
package memcached

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/ginshield/ginshield/internal/cache/store"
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

// Store is a store.Store that gets its atomicity from add and compare-and-swap. Expiry is rounded up to seconds.
type Store struct {
	*breaker.Breaker
	client     *memcache.Client
	limit      time.Duration // of one round trip
	background bool
	calls      chan struct{}
}

// New returns a store that waits at most the budget for a frozen server. One that
// is unreachable is no error, but a client that has none is.
func New(client *memcache.Client, cfg redisconn.Config) (*Store, error) {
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
	m := &Store{client: client, limit: cfg.Budget, calls: make(chan struct{}, maxCalls)}
	m.Breaker = breaker.New(breaker.Config{
		Server: "memcached", Budget: cfg.Budget, Logger: cfg.Logger, Connect: probe, Lasting: noServers, Ping: ping,
	})
	if err := m.Start(); err != nil {
		return nil, fmt.Errorf("option Memcached: %w: memcache.New keeps none if one address is not a host:port that resolves", err)
	}
	return m, nil
}

// Background returns the same store, for work that no request waits for.
func (m *Store) Background() *Store {
	return &Store{Breaker: m.Breaker, client: m.client, limit: m.Patience(), background: true, calls: make(chan struct{}, maxCalls)}
}

// call makes one round trip.
func (m *Store) call(fn func() error) error {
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

// Read implements store.Store.
func (m *Store) Read(keys, values []string) error {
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
			values[at] = valueOf(items[key])
			at++
		}
	}
	return nil
}

// Write implements store.Store.
func (m *Store) Write(items ...store.Item) error {
	for _, item := range items {
		if err := m.call(func() error { return m.client.Set(into(&memcache.Item{}, item)) }); err != nil {
			return err
		}
	}
	return nil
}

// Acquire implements store.Store. It looks for the entry with the lock in hand, since the last holder may have
// just filled it.
func (m *Store) Acquire(locks []store.Lock) error {
	for i := range locks {
		l := &locks[i]
		err := m.update(l.Key, func(holder string) (store.Item, bool) {
			l.Holder = cmp.Or(holder, l.Owner)
			return store.Item{Value: l.Owner, TTL: l.TTL}, l.Held()
		})
		if err == nil && l.Entry != "" {
			err = m.findEntry(l)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *Store) findEntry(l *store.Lock) error {
	var found [1]string
	if err := m.Read([]string{l.Entry}, found[:]); err != nil || !isUnseen(found[0], l) {
		return err
	}
	l.Holder, l.Found = "", found[0]
	return m.free(l)
}

func isUnseen(entry string, l *store.Lock) bool { return entry != "" && store.Head(entry) != l.Seen }

// Release implements store.Store.
func (m *Store) Release(locks []store.Lock) (err error) {
	for i := range locks {
		l := &locks[i]
		if l.Fill != "" {
			err = cmp.Or(err, m.update(l.Entry, func(old string) (store.Item, bool) {
				return store.Item{Value: l.Fill, TTL: l.FillTTL}, !l.Yields || !isUnseen(old, l)
			}))
		}
		err = cmp.Or(err, m.free(l))
	}
	return err
}

func (m *Store) free(l *store.Lock) error {
	return m.update(l.Key, func(holder string) (store.Item, bool) { return store.Item{}, holder == l.Owner })
}

// update replaces a key's value by what a function makes of it, atomically, unless that reports false.
func (m *Store) update(key string, change func(old string) (next store.Item, changes bool)) error {
	for range maxSwaps {
		var old *memcache.Item
		err := m.call(func() (err error) {
			old, err = m.client.Get(key)
			return err
		})
		if err != nil && !lostRace(err) {
			return err
		}
		next, changes := change(valueOf(old))
		next.Key = key
		switch {
		case !changes:
			return nil
		case old == nil:
			err = m.call(func() error { return m.client.Add(into(&memcache.Item{}, next)) })
		default:
			err = m.call(func() error { return m.client.CompareAndSwap(into(old, next)) })
		}
		if !lostRace(err) {
			return err
		}
	}
	return errContended
}

func valueOf(item *memcache.Item) string {
	if item == nil {
		return ""
	}
	return string(item.Value)
}

func into(item *memcache.Item, from store.Item) *memcache.Item {
	item.Key, item.Value, item.Expiration = from.Key, []byte(from.Value), 0
	if from.Value == "" {
		item.Expiration = 1 // no delete compares first, and twemproxy takes no negative expiry
	} else if from.TTL > 0 {
		// One second more, because memcached's clock ticks in whole seconds.
		item.Expiration = int32(min((from.TTL+time.Second-1)/time.Second+1, maxRelative))
	}
	return item
}
