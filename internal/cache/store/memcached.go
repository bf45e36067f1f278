package store

import (
	"context"
	"errors"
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
	client *memcache.Client
	budget time.Duration
	calls  chan struct{}
}

// NewMemcached returns a store that waits at most the budget for a frozen server.
func NewMemcached(client *memcache.Client, cfg redisconn.Config) *Memcached {
	m := &Memcached{client: client, budget: cfg.Budget, calls: make(chan struct{}, maxCalls)}
	m.Breaker = breaker.New(breaker.Config{
		Server: "memcached", Budget: cfg.Budget, Logger: cfg.Logger,
		Probe: func(context.Context) error { return client.Ping() },
	})
	m.Start()
	return m
}

func (m *Memcached) call(fn func() error) error {
	m.calls <- struct{}{}
	defer func() { <-m.calls }()
	err := m.Call(m.budget, func(context.Context) error { return fn() })
	// A value that is too large, or full memory, is an answer from a healthy server.
	if err != nil && !errors.Is(err, breaker.ErrDown) && !errors.Is(err, errContended) && !strings.Contains(err.Error(), "SERVER_ERROR") {
		m.Trip(err)
	}
	return err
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
	for part := range slices.Chunk(ops, 4) {
		own := slices.Clone(part) // a call that times out goes on running
		if err := m.call(func() error {
			for i := range own {
				if err := m.apply(&own[i]); err != nil {
					return err
				}
			}
			return nil
		}); err != nil {
			return err
		}
		copy(part, own)
	}
	return nil
}

func (m *Memcached) apply(op *Op) error {
	for range maxSwaps {
		item, err := m.client.Get(op.Key)
		if err != nil && !errors.Is(err, memcache.ErrCacheMiss) {
			return err
		}
		old, now := cellOf(item), time.Now().UnixMilli()
		switch next := op.applyTo(old, now); {
		case next == old:
			return nil
		case item == nil:
			err = m.client.Add(next.into(&memcache.Item{Key: op.Key}, now))
		default:
			err = m.client.CompareAndSwap(next.into(item, now))
		}
		if !errors.Is(err, memcache.ErrNotStored) && !errors.Is(err, memcache.ErrCASConflict) && !errors.Is(err, memcache.ErrCacheMiss) {
			return err
		}
	}
	return errContended
}

func cellOf(item *memcache.Item) cell {
	if item == nil {
		return cell{}
	}
	return cell{value: string(item.Value), deadline: int64(item.Flags) * 1000}
}

func (c cell) into(item *memcache.Item, now int64) *memcache.Item {
	item.Value, item.Flags, item.Expiration = []byte(c.value), uint32(c.deadline/1000), 0
	if c.value == "" {
		item.Expiration = -1 // the only delete that compares first
	} else if c.deadline != 0 {
		// One second more, because memcached's clock ticks in whole seconds.
		item.Expiration = int32(min(max(c.deadline-now+999, 0)/1000+1, maxRelative))
	}
	return item
}
