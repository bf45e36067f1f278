package ratelimit

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, testutil.ClientGoroutines()...) }

func open(t *testing.T, rdb *redis.Client, opts Options) *Limiter {
	opts.Logger = testutil.Quiet
	if opts.Budget == 0 {
		opts.Budget = testutil.Patient
	}
	l, err := New(rdb, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

// onEither passes a typed nil client for the run in process.
func onEither(t *testing.T, test func(t *testing.T, rdb *redis.Client)) {
	t.Run("in process", func(t *testing.T) { test(t, nil) })
	t.Run("redis", func(t *testing.T) { test(t, testutil.Client(t, testutil.Redis(t).Addr)) })
}

func take(t *testing.T, l *Limiter, key string, limit Limit, cost int) Decision {
	d, err := l.AllowN(context.Background(), key, limit, cost)
	if err != nil {
		t.Error(err)
	}
	return d
}

func TestFirstRequestReportsExactValues(t *testing.T) {
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		l := open(t, rdb, Options{})
		for n := 1; n <= 300; n++ {
			for _, limit := range []Limit{PerSecond(n), PerMinute(n), PerDay(n), PerSecond(n * 3000)} {
				d := take(t, l, "k", limit, 1)
				off := d.ResetAfter - limit.Period/time.Duration(limit.Rate)
				if !d.Allowed || d.Remaining != limit.Burst-1 || d.RetryAfter != 0 || off.Abs() > time.Microsecond {
					t.Fatalf("%v: got %+v", limit, d)
				}
			}
		}
	})
}

func TestConcurrentCallersGetExactlyTheBurst(t *testing.T) {
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		limiters := []*Limiter{open(t, rdb, Options{})}
		for rdb != nil && len(limiters) < 4 {
			limiters = append(limiters, open(t, rdb, Options{}))
		}
		for round := range 30 {
			var spent atomic.Int64
			var remaining sync.Map
			var callers sync.WaitGroup
			for i := range 200 {
				callers.Go(func() {
					cost := 1 + i%(1+round%3)
					d := take(t, limiters[i%len(limiters)], strconv.Itoa(round), PerHour(50), cost)
					if !d.Allowed {
						return
					}
					spent.Add(int64(cost))
					if _, twice := remaining.LoadOrStore(d.Remaining, true); twice {
						t.Errorf("two callers were left %d tokens", d.Remaining)
					}
				})
			}
			callers.Wait()
			if spent.Load() != 50 {
				t.Fatalf("round %d: %d tokens were spent", round, spent.Load())
			}
		}
	})
}

func TestClientThatWaitsRetryAfterIsAdmitted(t *testing.T) {
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		l, limit := open(t, rdb, Options{}), Limit{Rate: 70, Period: time.Second, Burst: 2}
		for range 10 {
			d := take(t, l, "k", limit, 2)
			for d.Allowed {
				d = take(t, l, "k", limit, 2)
			}
			time.Sleep(d.RetryAfter) // Redis's clock cannot be replaced
			d = take(t, l, "k", limit, 2)
			if !d.Allowed {
				t.Fatalf("refused again: %+v", d)
			}
		}
	})
}

func TestBadRequestsNameTheValue(t *testing.T) {
	l := open(t, nil, Options{})
	for cause, c := range map[string]struct {
		limit Limit
		cost  int
	}{
		"rate 0": {PerSecond(0), 1}, "period 0s": {Limit{Rate: 1}, 1}, "burst -1": {Limit{1, time.Second, -1}, 1},
		"cost: 6": {PerSecond(5), 6}, "cost: -1": {PerSecond(5), -1},
	} {
		_, err := l.AllowN(t.Context(), "k", c.limit, c.cost)
		if err == nil || !strings.Contains(err.Error(), cause) || errors.Is(err, ErrCost) != (c.cost != 1) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
	for cause, c := range map[string]struct {
		rdb  redis.UniversalClient
		opts Options
	}{
		"Lease -1ns": {nil, Options{Lease: -1}}, "Budget 1ns": {nil, Options{Budget: 1}},
		"Ring is not supported": {&redis.Ring{}, Options{}},
	} {
		if _, err := New(c.rdb, c.opts); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
	}
}

func TestWrongPasswordFailsAtStartUp(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t, "--requirepass", "right").Addr)
	if _, err := New(rdb, Options{}); err == nil || !strings.Contains(err.Error(), "NOAUTH") {
		t.Errorf("got %v", err)
	}
}

func TestFloodCostsRedisNothingAndResetIsNoticed(t *testing.T) {
	rdb := testutil.Client(t, testutil.AnyRedis(t))
	a, b := open(t, rdb, Options{}), open(t, rdb, Options{})
	began := time.Now()
	for range 10_000 {
		take(t, a, "sk-secret", PerHour(5), 1)
	}
	if s := a.Stats(); s.Allowed != 5 || s.RedisCalls > 5+int64(time.Since(began)/time.Second) {
		t.Errorf("%+v", s)
	}
	keys := testutil.Keys(t, rdb, "*")
	if len(keys) != 1 || !strings.HasPrefix(keys[0], "ginshield:") || strings.Contains(keys[0], "secret") {
		t.Errorf("keys: %q", keys)
	}
	if err := b.Reset(t.Context(), "sk-secret", PerHour(5)); err != nil {
		t.Fatal(err)
	}
	testutil.Eventually(t, "the reset is noticed", func() bool {
		return take(t, a, "sk-secret", PerHour(5), 1).Allowed
	})
}

func TestLeasesSaveCallsAndKeepTheirBound(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	limiters := []*Limiter{open(t, rdb, Options{Lease: time.Second}), open(t, rdb, Options{Lease: time.Second})}
	limit := Limit{Rate: 100, Period: time.Second, Burst: 2000}
	began := time.Now()
	admitted := 0
	for i := range 4000 {
		if take(t, limiters[i%2], "k", limit, 1).Allowed {
			admitted++
		}
		if i == 500 && limiters[0].Stats().RedisCalls > 50 {
			t.Errorf("%+v", limiters[0].Stats())
		}
	}
	if most := limit.Burst + int(time.Since(began).Seconds()*100) + 1; admitted > most || admitted < limit.Burst-200 {
		t.Errorf("admitted %d, with a bound of %d", admitted, most)
	}
}

func TestOutagePolicies(t *testing.T) {
	for outage, want := range map[Outage]int{LimitLocally: 5, AllowAll: 20, DenyAll: 0} {
		server := testutil.Redis(t)
		rdb := testutil.Client(t, server.Addr)
		server.Kill()
		l, admitted := open(t, rdb, Options{OnOutage: outage}), 0
		for range 20 {
			if d := take(t, l, "k", PerHour(5), 1); d.Allowed && d.Degraded {
				admitted++
			}
		}
		if admitted != want || !l.Stats().Degraded {
			t.Errorf("policy %d admitted %d: %+v", outage, admitted, l.Stats())
		}
		server.Restart()
		testutil.Eventually(t, "Redis is picked up", func() bool { return !take(t, l, "k", PerHour(5), 1).Degraded })
	}
}

func TestFrozenRedisCostsOneBudgetAndThenNothing(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		l := open(t, link.Client, Options{Budget: testutil.DefaultBudget})
		request := func() {
			if d := take(t, l, "k", PerHour(100), 1); !d.Allowed || !d.Degraded {
				t.Errorf("%+v", d)
			}
		}
		link.CheckBudget(t, request, request)
		if d := take(t, l, "k", PerHour(100), 1); d.Degraded {
			t.Errorf("after Redis is back: %+v", d)
		}
	})
}

// breakingConn loses one answer, after Redis has run the command.
type breakingConn struct {
	net.Conn
	armed *atomic.Bool
}

func (c breakingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if strings.HasPrefix(string(p[:n]), "*4") && c.armed.Swap(false) {
		return 0, io.EOF
	}
	return n, err
}

func TestLostAnswerChargesARequestOnce(t *testing.T) {
	var armed atomic.Bool
	dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return breakingConn{conn, &armed}, err
	}
	rdb := redis.NewClient(&redis.Options{Addr: testutil.Redis(t).Addr, Dialer: dial})
	defer rdb.Close()
	l := open(t, rdb, Options{})
	take(t, l, "k", PerDay(100), 1)
	armed.Store(true)
	lost := take(t, l, "k", PerDay(100), 1)
	testutil.Eventually(t, "Redis is back", func() bool { return !l.Stats().Degraded })
	if d := take(t, l, "k", PerDay(100), 1); !lost.Degraded || d.Remaining != 97 {
		t.Errorf("%+v, then %+v", lost, d)
	}
}

func TestAllowInProcessAllocatesNothing(t *testing.T) {
	l := open(t, nil, Options{})
	if n := testing.AllocsPerRun(100, func() { take(t, l, "k", PerSecond(50), 1) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
