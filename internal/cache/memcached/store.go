// Package memcached keeps the cache's entries in memcached, and lets instances that have no Redis share a cache.
//
// Together with Redis, memcached only holds entries and locks, which is the job of Store. Without Redis there is
// no feed and no heartbeat, and two more types take their places:
//
//   - Versions tells readers of writes, through a version key for each set of rows. The readers' side is in
//     versions.go, and the writers' in intents.go.
//   - Member decides when the cache may be trusted after a start or an outage; see member.go.
//
// Start in store.go, and then read versions.go.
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
	// maxCalls bounds a Store's concurrent calls, since the client opens a connection for each.
	maxCalls = 16
	// maxSwaps bounds the compare-and-swap attempts of one update.
	maxSwaps = 100
)

var errContended = errors.New("memcached: a key kept changing")

// Store is a store.Store that gets its atomicity from add and compare-and-swap. Expiry is rounded up to seconds.
type Store struct {
	*breaker.Breaker
	client     *memcache.Client
	limit      time.Duration // of one round trip
	background bool
	calls      chan struct{} // holds a value for each call in progress
}

// New returns a store that waits at most the budget for a frozen server. An unreachable server is not an error,
// but a client that has no servers is.
func New(client *memcache.Client, cfg redisconn.Config) (*Store, error) {
	probe := func(context.Context) error {
		// Ping alone would succeed on a client that has no servers.
		if _, err := client.Get(cfg.Prefix + ":probe"); errors.Is(err, memcache.ErrNoServers) {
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
		Server: "memcached", Budget: cfg.Budget, Logger: cfg.Logger, Connect: probe, IsPermanent: noServers, Ping: ping,
	})
	if err := m.Start(); err != nil {
		return nil, fmt.Errorf("option Memcached: %w: "+
			"memcache.New keeps none if one address is not a host:port that resolves", err)
	}
	return m, nil
}

// Background returns the same store, for work that no request waits for.
func (m *Store) Background() *Store {
	return &Store{
		Breaker:    m.Breaker,
		client:     m.client,
		limit:      m.BackgroundTimeout(),
		background: true,
		calls:      make(chan struct{}, maxCalls),
	}
}

// call runs fn, which makes one round trip, under the circuit breaker. A failure trips the breaker, unless it is a
// lost race or a refusal by a healthy server.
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

// lostRace reports whether an error says that a key was missing, or had changed since it was read.
func lostRace(err error) bool {
	return errors.Is(err, memcache.ErrNotStored) ||
		errors.Is(err, memcache.ErrCASConflict) ||
		errors.Is(err, memcache.ErrCacheMiss)
}

// Read implements store.Store.
func (m *Store) Read(keys, values []string) error {
	at := 0
	for part := range slices.Chunk(slices.Clone(keys), 1000) {
		var items map[string]*memcache.Item
		err := m.call(func() (err error) {
			items, err = m.client.GetMulti(part)
			return err
		})
		if err != nil {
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
		if err := m.call(func() error { return m.client.Set(fillItem(&memcache.Item{}, item)) }); err != nil {
			return err
		}
	}
	return nil
}

// Acquire implements store.Store. It looks for the entry after it has tried the lock, since the lock's last holder
// may have just filled the entry.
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

// findEntry reads a lock's entry. If there is one that the caller has not seen, it sets Found and frees the lock.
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
			fillErr := m.update(l.Entry, func(old string) (store.Item, bool) {
				return store.Item{Value: l.Fill, TTL: l.FillTTL}, !l.Yields || !isUnseen(old, l)
			})
			err = cmp.Or(err, fillErr)
		}
		freeErr := m.free(l)
		err = cmp.Or(err, freeErr)
	}
	return err
}

// free deletes a lock if its Owner holds it.
func (m *Store) free(l *store.Lock) error {
	return m.update(l.Key, func(holder string) (store.Item, bool) { return store.Item{}, holder == l.Owner })
}

// update atomically replaces a key's value by the item that change makes of it, unless change reports false. It
// calls change again whenever another client has changed the key in between.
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
			err = m.call(func() error { return m.client.Add(fillItem(&memcache.Item{}, next)) })
		default:
			err = m.call(func() error { return m.client.CompareAndSwap(fillItem(old, next)) })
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

// fillItem copies a store.Item into a memcache item, which it returns. The item keeps its compare-and-swap ID. A
// deletion becomes an empty value that soon expires.
func fillItem(item *memcache.Item, from store.Item) *memcache.Item {
	item.Key, item.Value = from.Key, []byte(from.Value)
	item.Expiration = 0
	if from.Value == "" {
		item.Expiration = 1 // memcached's delete cannot compare first, and twemproxy rejects a negative expiry
	} else if from.TTL > 0 {
		// One second more, because memcached's clock ticks in whole seconds.
		item.Expiration = int32(min((from.TTL+time.Second-1)/time.Second+1, maxRelative))
	}
	return item
}
