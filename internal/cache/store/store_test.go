package store_test

import (
	"context"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/ginshield/ginshield/internal/cache/memcached"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

var config = redisconn.Config{Prefix: "test", Budget: testutil.Patient, Logger: testutil.Quiet}

func TestRedis(t *testing.T) {
	l, err := redisconn.New(testutil.Client(t, testutil.Redis(t).Addr), config, redisconn.Needs{})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	suite(t, store.Redis{Conn: l})
}

func TestMemcached(t *testing.T) {
	m, err := memcached.New(memcache.New(testutil.Memcached(t).Addr), config)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	suite(t, m)
	if err := m.Write(store.Item{Key: "huge", Value: strings.Repeat("x", 2<<20)}); err == nil || !m.Up() {
		t.Errorf("an item over the size limit: %v, up %v", err, m.Up())
	}
}

// twemproxyConn closes at a command with a negative expiry, as a connection to twemproxy does.
type twemproxyConn struct{ net.Conn }

var negativeExpiry = regexp.MustCompile(`^(set|add|cas) \S+ \d+ -`)

func (c twemproxyConn) Write(command []byte) (int, error) {
	if negativeExpiry.Match(command) {
		c.Close()
	}
	return c.Conn.Write(command)
}

func TestMemcachedBehindTwemproxy(t *testing.T) {
	client := memcache.New(testutil.Memcached(t).Addr)
	client.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return twemproxyConn{conn}, err
	}
	m, err := memcached.New(client, config)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	suite(t, m)
}

type tester struct {
	t *testing.T
	store.Store
}

func (s tester) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Error(err)
	}
}

func (s tester) read(key string) string {
	values := make([]string, 2)
	s.check(s.Read([]string{"absent", key}, values))
	return values[0] + values[1]
}

func (s tester) acquire(lock store.Lock) store.Lock {
	locks := []store.Lock{lock}
	s.check(s.Acquire(locks))
	return locks[0]
}

func (s tester) release(lock store.Lock) { s.check(s.Release([]store.Lock{lock})) }

func (s tester) expect(what string, holds bool) {
	s.t.Helper()
	if !holds {
		s.t.Error("not true:", what)
	}
}

func suite(t *testing.T, tested store.Store) {
	s := tester{t, tested}
	const year = 365 * 24 * time.Hour // past what memcached reads as a duration
	for _, value := range []string{"\x00\xff \r\n", ""} {
		s.check(s.Write(store.Item{Key: "k", Value: value, TTL: year}))
		s.expect("a key holds what was written", s.read("k") == value)
	}
	s.testFills()
	s.testRace()
	s.testExpiry()
}

func (s tester) testFills() {
	const first, second = "the first value of the key", "the second value"
	lock := func(owner, seen, fill string, yields bool) store.Lock {
		return store.Lock{
			Key: "lock", Owner: owner, TTL: time.Hour,
			Entry: "entry", Seen: store.Head(seen), Fill: fill, FillTTL: time.Hour, Yields: yields,
		}
	}
	s.expect("a free lock is taken", s.acquire(lock("a", "", "", false)).Holder == "a")
	s.release(lock("b", "", "", false))
	s.expect("only its owner frees it", s.acquire(lock("b", "", "", false)).Holder == "a")
	s.release(lock("a", "", first, true))
	found := s.acquire(lock("b", "", "", false)).Found
	s.expect("an entry is found in place of a lock", found == first && s.read("lock") == "")
	s.expect("unless it has been seen", s.acquire(lock("b", first, "", false)).Holder == "b")
	s.release(lock("b", "", second, true))
	s.expect("a fill yields to an entry that it has not seen", s.read("entry") == first && s.read("lock") == "")
	s.release(lock("b", "", second, false))
	s.expect("or else replaces it", s.read("entry") == second)
}

func (s tester) testRace() {
	var winners atomic.Int64
	var racers sync.WaitGroup
	for i := range 20 {
		racers.Go(func() {
			if lock := s.acquire(store.Lock{Key: "raced", Owner: strconv.Itoa(i), TTL: time.Hour}); lock.Held() {
				winners.Add(1)
			}
		})
	}
	racers.Wait()
	s.expect("one of many takes a lock", winners.Load() == 1)
}

func (s tester) testExpiry() {
	const moment = 300 * time.Millisecond
	s.acquire(store.Lock{Key: "renewed", Owner: "a", TTL: moment})
	s.acquire(store.Lock{Key: "renewed", Owner: "a", TTL: time.Hour})
	s.acquire(store.Lock{Key: "abandoned", Owner: "a", TTL: moment})
	s.check(s.Write(store.Item{Key: "brief", Value: "v", TTL: moment}))
	testutil.Eventually(s.t, "short lives end", func() bool { return s.read("brief")+s.read("abandoned") == "" })
	s.expect("a renewed lock lasts", s.read("renewed") == "a")
}
