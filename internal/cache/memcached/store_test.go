package memcached

import (
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/testutil"
)

// What Store has in common with Redis, such as locks and fills, is tested in package store.

var config = redisconn.Config{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet}

func connect(t *testing.T, server *testutil.Server) *Store {
	t.Helper()
	client := memcache.New(server.Addr)
	client.Timeout = testutil.Patient
	s, err := New(client, config)
	check(t, err)
	t.Cleanup(func() {
		s.Close()
		_ = client.Close() // the server may have been killed
	})
	return s
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func get(t *testing.T, s *Store, key string) string {
	t.Helper()
	var value [1]string
	check(t, s.Read([]string{key}, value[:]))
	return value[0]
}

func TestClientWithoutServersIsRefused(t *testing.T) {
	if _, err := New(memcache.New(), config); !errors.Is(err, memcache.ErrNoServers) {
		t.Errorf("got %v, want ErrNoServers", err)
	}
}

func TestReadOfManyKeysKeepsTheirOrder(t *testing.T) {
	s := connect(t, testutil.Memcached(t))
	keys := make([]string, 2500) // three round trips
	for i := range keys {
		keys[i] = "key" + strconv.Itoa(i)
	}
	want := map[int]string{0: "first", 999: "end of a part", 1000: "start of a part", 2499: "last"}
	for i, value := range want {
		check(t, s.Write(store.Item{Key: keys[i], Value: value}))
	}

	values := make([]string, len(keys))
	check(t, s.Read(keys, values))
	for i, value := range values {
		if value != want[i] {
			t.Errorf("%s is %q, want %q", keys[i], value, want[i])
		}
	}
}

func TestUpdateStartsAgainWhenAnotherClientComesBetween(t *testing.T) {
	s := connect(t, testutil.Memcached(t))
	var seen []string
	check(t, s.update("k", func(old string) (store.Item, bool) {
		seen = append(seen, old)
		if len(seen) < 3 { // first the key is created, and then it is changed
			check(t, s.Write(store.Item{Key: "k", Value: "rival" + strconv.Itoa(len(seen))}))
		}
		return store.Item{Value: old + "+mine"}, true
	}))
	if got := get(t, s, "k"); got != "rival2+mine" {
		t.Errorf("the key holds %q, after attempts on %q", got, seen)
	}
}

func TestUpdateGivesUpOnAKeyThatKeepsChanging(t *testing.T) {
	s := connect(t, testutil.Memcached(t))
	err := s.update("k", func(string) (store.Item, bool) {
		check(t, s.Write(store.Item{Key: "k", Value: "rival"}))
		return store.Item{Value: "mine"}, true
	})
	if !errors.Is(err, errContended) || !s.Up() {
		t.Errorf("got %v, and up is %v; want errContended from a server that is up", err, s.Up())
	}
}

func TestOnlyAFailureOfTheServerTripsTheBreaker(t *testing.T) {
	server := testutil.Memcached(t)
	s := connect(t, server)
	if err := s.Write(store.Item{Key: "k", Value: strings.Repeat("x", 2<<20)}); err == nil || !s.Up() {
		t.Errorf("a value that is too large: got %v, and up is %v", err, s.Up())
	}

	server.Kill()
	item := store.Item{Key: "k", Value: "v"}
	if err := s.Write(item); err == nil || s.Up() {
		t.Errorf("a dead server: got %v, and up is %v", err, s.Up())
	}
	if err := s.Write(item); !errors.Is(err, breaker.ErrDown) {
		t.Errorf("the next call: got %v, want ErrDown", err)
	}
}

func TestExpiryIsInWholeSecondsAndNeverEarly(t *testing.T) {
	for name, c := range map[string]struct {
		item store.Item
		want int32
	}{
		"no TTL":            {store.Item{Value: "v"}, 0},
		"part of a second":  {store.Item{Value: "v", TTL: time.Millisecond}, 2},
		"whole seconds":     {store.Item{Value: "v", TTL: 5 * time.Second}, 6},
		"more than 30 days": {store.Item{Value: "v", TTL: 365 * 24 * time.Hour}, maxRelative},
		"a deletion":        {store.Item{TTL: time.Hour}, 1},
	} {
		if got := fillItem(&memcache.Item{Expiration: 99}, c.item).Expiration; got != c.want {
			t.Errorf("%s: the expiry is %d, want %d", name, got, c.want)
		}
	}
}
