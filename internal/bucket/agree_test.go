package bucket

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestScriptAndRedisRateAgree(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	s, random := open(t, rdb), rand.New(rand.NewPCG(1, 2))
	// ask returns what is decided, and by how much the stored time has moved.
	ask := func(q *Quota, key string, cost int, send func(group) error) (result string) {
		c := &call{
			request: request{q, s.Key(key), action{take, float64(cost)}},
			digest:  keytext.Digest(key), allowed: 1, toFull: []int64{0},
		}
		name := s.shared.keys.anchor(q.parts[0].fixed, c.digest)
		before, missing := rdb.Get(t.Context(), name).Float64()
		if err := send(group{parts: q.parts, calls: []*call{c}}); err != nil {
			t.Fatal(err)
		}
		result = fmt.Sprintf("%d allowed and %d left", c.allowed, q.shared[0].left(c.toFull[0]))
		if missing != nil {
			return result
		}
		after, _ := rdb.Get(t.Context(), name).Float64()
		fullAt := time.Date(2017, 1, 1, 0, 0, int(after), 0, time.UTC)
		if life := rdb.TTL(t.Context(), name).Val(); (life - time.Until(fullAt)).Abs() > time.Minute {
			t.Errorf("full at %v, and kept for %v", fullAt, life)
		}
		return fmt.Sprint(result, ", moved by ", after-before)
	}
	byScript := func(g group) error { return s.shared.runScript([]group{g}) }
	ways := []func(group) error{byScript, s.shared.askRedisRate}

	for round := range 150 {
		limit := Limit{
			Rate:   1 + random.IntN(300),
			Period: time.Duration(1+random.IntN(90)) * day,
			Burst:  1 + random.IntN(30),
		}
		requests := 8
		if round%2 == 0 { // a limit so fast that only a first request gives a repeatable result
			limit.Rate, limit.Period, requests = 1+random.IntN(3_000_000), time.Second, 1
		}
		q := s.Quota(fixed(limit))
		for range requests {
			cost := 1 + random.IntN(limit.Burst)
			want := ask(q, fmt.Sprint("redis_rate", round), cost, s.shared.askRedisRate)
			script := ask(q, fmt.Sprint("script", round), cost, byScript)
			mixed := ask(q, fmt.Sprint("both", round), cost, ways[random.IntN(2)])
			if script != want || mixed != want {
				t.Fatalf("%d of %+v: redis_rate has %s; the script %s; both in turn %s",
					cost, limit, want, script, mixed)
			}
		}
	}
}

func TestProcessAndRedisAgree(t *testing.T) {
	local, shared := open(t, nil), open(t, testutil.Client(t, testutil.Redis(t).Addr))
	random := rand.New(rand.NewPCG(3, 4))
	// Their intervals are whole seconds, which both clocks hold exactly, and are too long to pass during the test.
	limits := []Limit{perDay(12), perDay(16), perDay(24), {Rate: 8, Period: day, Burst: 20}, perHour(6), perHour(10)}
	draw := func(least, most int) (drawn []Limit) {
		for _, i := range random.Perm(len(limits))[:least+random.IntN(most-least+1)] {
			drawn = append(drawn, limits[i])
		}
		return drawn
	}
	for key := range 100 {
		own := draw(1, 2)
		specs := []Spec{fixed(own...)}
		for range 3 {
			spec := Spec{Limits: draw(1, 2), Changing: true, Replaced: own}
			if random.IntN(3) > 0 {
				spec.Replaced, spec.Unrelated = nil, draw(0, 1)
				spec.Kind, spec.GivenTo = 1<<random.IntN(3), Kinds(random.IntN(8))
			}
			specs = append(specs, spec)
		}
		for i := range 25 {
			spec := specs[random.IntN(len(specs))]
			tokens := random.IntN(9) - 3
			takes := random.IntN(3) > 0
			do := func(s *Store) []Decision {
				if takes {
					return []Decision{s.Take(s.Quota(spec), s.Key(strconv.Itoa(key)), max(tokens, 1))}
				}
				return s.Add(s.Quota(spec), s.Key(strconv.Itoa(key)), tokens)
			}
			want, got := do(local), do(shared)
			shared.shared.cached.forget(shared.Key(strconv.Itoa(key))) // so that each refusal reaches Redis
			for j := range want {
				if !areAlike(got[j], want[j]) {
					t.Fatalf("key %d, step %d, %d tokens under %+v: Redis has %+v, and the process %+v",
						key, i, tokens, spec, got, want)
				}
			}
		}
	}
}

// areAlike reports whether two decisions are equal but for the time that passed between them. That time can also
// break a tie between the limits that a refusal may describe.
func areAlike(a, b Decision) bool {
	const slack = 10 * time.Second
	if a.Allowed != b.Allowed || a.Degraded != b.Degraded || (a.RetryAfter-b.RetryAfter).Abs() > slack {
		return false
	}
	return !a.Allowed && a.Limit != b.Limit || a.Remaining == b.Remaining && (a.ResetAfter-b.ResetAfter).Abs() <= slack
}
