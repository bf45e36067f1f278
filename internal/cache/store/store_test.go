package store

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
	"github.com/maypok86/otter/v2"

	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

var config = redisconn.Config{Prefix: "test", Budget: testutil.Patient, Logger: testutil.Quiet}

func TestMemory(t *testing.T) {
	m := NewMemory(64 << 20)
	defer m.Close()
	suite(t, m)
}

func TestRedis(t *testing.T) {
	l, err := redisconn.New(testutil.Client(t, testutil.Redis(t).Addr), config, redisconn.Needs{})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	suite(t, Redis{l})
}

func TestMemcached(t *testing.T) {
	m, err := NewMemcached(memcache.New(testutil.Memcached(t).Addr), config)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	suite(t, m)
	if err := m.Apply([]Op{{Verb: Set, Key: "huge", Value: strings.Repeat("x", 2<<20)}}); err == nil || !m.Up() {
		t.Errorf("an item over the size limit: %v, up %v", err, m.Up())
	}
}

// twemproxyConn ends at a command with a negative expiry, as a connection to twemproxy does.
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
	m, err := NewMemcached(client, config)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	suite(t, m)
}

func TestMemoryIsBounded(t *testing.T) {
	m := NewMemory(1 << 20)
	defer m.Close()
	for i := range 20_000 {
		tester{t, m}.do(Set, strconv.Itoa(i), strings.Repeat("x", 1000), time.Hour)
	}
	cells := m.cells.(*otter.Cache[string, cell])
	if cells.CleanUp(); cells.EstimatedSize() > 1100 {
		t.Errorf("%d entries are kept", cells.EstimatedSize())
	}
}

type tester struct {
	t *testing.T
	Store
}

func (s tester) do(verb Verb, key, value string, ttl time.Duration) string {
	ops := []Op{{Verb: verb, Key: key, Value: value, TTL: ttl}}
	if err := s.Apply(ops); err != nil {
		s.t.Error(err)
	}
	return ops[0].Current
}

func (s tester) read(key string) string {
	values := make([]string, 2)
	if err := s.Read([]string{"absent", key}, values); err != nil || values[0] != "" {
		s.t.Error(values, err)
	}
	if HasIntent(values[1]) {
		return "intent"
	}
	return values[1]
}

func suite(t *testing.T, store Store) {
	s := tester{t, store}
	const year = 365 * 24 * time.Hour // past what memcached reads as a duration
	for i, step := range []struct {
		verb        Verb
		value, want string
	}{
		{Add, "a", "a"}, {Add, "b", "a"}, {Remove, "b", "a"}, {Extend, "b", "a"}, {Remove, "a", ""},
		{Set, "\x00\xff \r\n", "\x00\xff \r\n"}, {Remove, "", ""}, {Extend, "a", ""},
		{Set, "version", "version"}, {AddIntent, "W1", "intent"}, {Add, "version", "intent"}, {AddIntent, "W2", "intent"}, {AddIntent, "W2", "intent"},
		{RemoveIntent, "W1", "intent"}, {RemoveIntent, "W2", ""},
		{Set, "version", "version"}, {RemoveIntent, "W3", ""},
		{Append, "+", ""}, {Set, "v", "v"}, {Append, "+", "v+"}, {Append, strings.Repeat("x", MaxAppended-1), ""},
		{AddIntent, "W4", "intent"}, {Append, strings.Repeat("x", MaxAppended), "intent"}, {RemoveIntent, "W4", ""},
	} {
		if s.do(step.verb, "k", step.value, year); s.read("k") != step.want {
			t.Errorf("step %d, %s %q: the key holds %q, want %q", i, step.verb, step.value, s.read("k"), step.want)
		}
	}

	first, second := "the first value of the key", "the second value"
	for i, step := range []struct{ old, value, want string }{
		{Head(second), first, first}, {"", second, first}, {Head(second), second, first}, {Head(first), second, second},
	} {
		ops := []Op{{Verb: Swap, Key: "swapped", Old: step.old, Value: step.value, TTL: time.Hour}}
		if err := s.Apply(ops); err != nil || s.read("swapped") != step.want || ops[0].Current != Head(step.want) {
			t.Errorf("swap %d: the key holds %q, and the op says %q, %v", i, s.read("swapped"), ops[0].Current, err)
		}
	}

	var winners atomic.Int64
	var racers sync.WaitGroup
	for i := range 20 {
		racers.Go(func() {
			name := "W" + strconv.Itoa(i)
			if s.do(Add, "lock", name, time.Hour) == name {
				winners.Add(1)
			}
			s.do(AddIntent, "intents", name, time.Hour)
		})
	}
	if racers.Wait(); winners.Load() != 1 || strings.Count(s.do(Get, "intents", "", 0), ";") != 20 {
		t.Errorf("%d took the lock; intents: %s", winners.Load(), s.do(Get, "intents", "", 0))
	}

	const moment = 300 * time.Millisecond
	s.do(Set, "extended", "v", moment)
	s.do(Extend, "extended", "v", time.Hour)
	s.do(Extend, "extended", "v", time.Millisecond)
	s.do(AddIntent, "shared", "Dead", moment)
	s.do(AddIntent, "shared", "Live", time.Hour)
	s.do(AddIntent, "abandoned", "Dead", moment)
	s.do(Set, "brief", "v", moment)
	testutil.Eventually(t, "short lives end", func() bool { return s.read("brief")+s.read("abandoned") == "" })
	if s.do(RemoveIntent, "shared", "Live", 0); s.read("extended") != "v" || s.read("shared") != "" {
		t.Errorf("extended holds %q, shared %q", s.read("extended"), s.read("shared"))
	}
}
