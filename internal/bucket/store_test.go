package bucket

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, testutil.ClientGoroutines()...) }

const day = 24 * time.Hour

func perDay(n int) Limit  { return Limit{Rate: n, Period: day, Burst: n} }
func perHour(n int) Limit { return Limit{Rate: n, Period: time.Hour, Burst: n} }

func open(t *testing.T, rdb *redis.Client) *Store {
	s, err := New(rdb, Options{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	return s
}

func onEither(t *testing.T, test func(t *testing.T, s *Store)) {
	t.Run("in process", func(t *testing.T) { test(t, open(t, nil)) })
	t.Run("on Redis", func(t *testing.T) { test(t, open(t, testutil.Client(t, testutil.AnyRedis(t)))) })
}

func fixed(limits ...Limit) Spec { return Spec{Limits: limits} }
func plan(limits ...Limit) Spec  { return Spec{Limits: limits, Changing: true} }

func override(own Limit, limits ...Limit) Spec {
	return Spec{Limits: limits, Changing: true, Replaced: []Limit{own}}
}

func TestBucketStepByStep(t *testing.T) {
	const ms = time.Millisecond
	s, limit := open(t, nil), Limit{Rate: 10, Period: time.Second, Burst: 3}
	for i, step := range []struct {
		at           time.Duration
		cost         int
		remaining    int
		retry, reset time.Duration
	}{
		{0, 1, 2, 0, 100 * ms},
		{0, 2, 0, 0, 300 * ms},
		{0, 1, 0, 100 * ms, 300 * ms},
		{99 * ms, 1, 0, 1 * ms, 201 * ms},
		{100 * ms, 1, 0, 0, 300 * ms},
		{250 * ms, 2, 1, 50 * ms, 150 * ms},
		{time.Hour, 3, 0, 0, 300 * ms},
	} {
		want := Decision{
			Allowed: step.retry == 0, Limit: limit, Remaining: step.remaining,
			RetryAfter: step.retry, ResetAfter: step.reset,
		}
		for _, spec := range []Spec{fixed(limit), plan(limit)} {
			if got := s.local.take(s.Quota(spec), Key{}, step.cost, int64(step.at)); got != want {
				t.Errorf("step %d of %v: got %+v, want %+v", i, spec, got, want)
			}
		}
	}
}

// Callers read the clock before they lock a bucket, so one with an earlier reading can come second.
func TestOvertakenCallerGetsTheLastToken(t *testing.T) {
	limit := perHour(2)
	for name, c := range map[string]struct{ first, second Spec }{
		"fixed limit":  {fixed(limit), fixed(limit)},
		"two limits":   {fixed(perDay(9), limit), fixed(perDay(9), limit)},
		"plan":         {plan(limit), plan(limit)},
		"override":     {override(perDay(1), limit), override(perDay(1), limit)},
		"new override": {fixed(limit), override(limit, limit, perDay(9))},
	} {
		s := open(t, nil)
		s.local.take(s.Quota(c.first), Key{}, 1, 1000)
		want := Decision{Allowed: true, Limit: limit, ResetAfter: time.Hour}
		if got := s.local.take(s.Quota(c.second), Key{}, 1, 999); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func TestManyKeysStayUnderTheCapAndAFlooderIsKept(t *testing.T) {
	s := open(t, nil)
	for _, kind := range []func(...Limit) Spec{fixed, plan} {
		buckets, hourly, daily := newLocalBuckets(1024), s.Quota(kind(perHour(1))), s.Quota(kind(perDay(1)))
		random, admitted := rand.New(rand.NewPCG(1, 1)), 0
		for i := range int64(100_000) {
			for i%5000 == 0 && buckets.take(hourly, Key{}, 1, i).Allowed {
				admitted++
			}
			buckets.take(daily, Key{Hash: random.Uint64()}, 1, i)
		}
		if kept := buckets.buckets.Len() + buckets.records.Len(); admitted != 1 || kept > 1024 {
			t.Errorf("the flooder was admitted %d times, and %d keys are kept", admitted, kept)
		}
	}
}

func TestCallersWhoComeTogetherShareAScriptAndAreEachDecided(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		s := open(t, link.Client)
		defer s.Close()
		specs := []Spec{
			fixed(perDay(3)), fixed(perHour(4), perDay(3)),
			plan(perHour(4), perDay(3)), override(perDay(1), perDay(3)),
		}
		var left [100][5]int
		var callers sync.WaitGroup
		link.Delay(10 * time.Millisecond)
		for key := range left {
			for i := range left[key] {
				callers.Go(func() {
					if d := s.Take(s.Quota(specs[key%len(specs)]), s.Key(strconv.Itoa(key)), 1); d.Allowed {
						left[key][i] = 1 << d.Remaining
					}
				})
			}
		}
		callers.Wait()
		for key, bits := range left {
			if bits[0]+bits[1]+bits[2]+bits[3]+bits[4] != 0b111 {
				t.Errorf("key %d: %b, want three admissions that leave 2, 1 and 0", key, bits)
			}
		}
		if stats := s.Stats(); stats.RedisCalls > 6 || stats.Fallbacks > 0 {
			t.Errorf("%+v", stats)
		}
	})
}

func TestCallsOfOneBatchSeeWhatTheOthersHaveSpent(t *testing.T) {
	s := open(t, testutil.Client(t, testutil.AnyRedis(t)))
	for key, specs := range [][]Spec{
		{fixed(perDay(5)), fixed(perHour(9), perDay(5))},
		{plan(perDay(5)), plan(perDay(4))},
	} {
		var b batch
		for _, spec := range specs {
			for _, cost := range []float64{2, 1} {
				b.add(request{s.Quota(spec), s.Key(strconv.Itoa(key)), action{take, cost}}, 0)
			}
		}
		if err := s.shared.send(&b); err != nil {
			t.Fatal(err)
		}
		spent := 0
		for _, c := range b.calls {
			spent += c.allowed * int(c.action.tokens)
		}
		if want := specs[1].Limits[len(specs[1].Limits)-1].Burst; spent != want {
			t.Errorf("%v: %d tokens were spent, want %d", specs, spent, want)
		}
	}
}

// valkeyWords is a hook that rewords Redis's error for an unknown script as Valkey words it.
type valkeyWords struct{ *testutil.Link }

func (valkeyWords) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		err := next(ctx, cmds)
		if redis.HasErrorPrefix(cmds[0].Err(), "NOSCRIPT") {
			cmds[0].SetErr(serverError("NOSCRIPT No matching script."))
		}
		return err
	}
}

type serverError string

func (e serverError) Error() string { return string(e) }
func (serverError) RedisError()     {}

func TestLoneCallSendsItsScriptInWhateverWordsThatIsAskedFor(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	rdb.AddHook(valkeyWords{new(testutil.Link)})
	expectTurns(t, open(t, rdb), "k", turn{fixed(perDay(2)), 3, 2})
}

func TestRefundIsNotHiddenByARefusalInItsBatch(t *testing.T) {
	s := open(t, testutil.Client(t, testutil.AnyRedis(t)))
	q := s.Quota(fixed(perDay(2)))
	s.Add(q, s.Key("k"), 2)
	var b batch
	b.add(request{q, s.Key("other"), action{take, 1}}, 0)
	b.add(request{q, s.Key("k"), action{add, -2}}, 0)
	// This take joins the group of the first take, and so runs before the refund.
	b.add(request{q, s.Key("k"), action{take, 1}}, 0)
	if err := s.shared.send(&b); err != nil {
		t.Fatal(err)
	}
	expectTurns(t, s, "k", turn{fixed(perDay(2)), 3, 2})
}
