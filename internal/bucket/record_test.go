package bucket

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/testutil"
)

// turn is a number of requests under one spec, and how many of them are admitted.
type turn struct {
	spec            Spec
	asked, admitted int
}

func expectTurns(t *testing.T, s *Store, key string, turns ...turn) {
	t.Helper()
	for i, turn := range turns {
		admitted := 0
		for range turn.asked {
			if d := s.Take(s.Quota(turn.spec), s.Key(key), 1); d.Allowed && !d.Degraded {
				admitted++
			}
		}
		if admitted != turn.admitted {
			t.Errorf("%s, turn %d: %d admitted, want %d", key, i, admitted, turn.admitted)
		}
	}
}

func TestUsageIsKeptWhenLimitsChange(t *testing.T) {
	ten, fifteen := perDay(10), perDay(15)
	perSecond := Limit{Rate: 100, Period: time.Second}
	reads := Spec{Limits: []Limit{ten}, Changing: true, Kind: 1, GivenTo: 1}
	writes := Spec{Limits: []Limit{fifteen}, Changing: true, Kind: 2, GivenTo: 2}
	writesOfAPlan := Spec{Limits: []Limit{fifteen}, Changing: true, Kind: 2, GivenTo: 3}
	alsoOthersReads := Spec{Limits: []Limit{fifteen}, Changing: true, Kind: 2, GivenTo: 3, Unrelated: []Limit{ten}}
	onEither(t, func(t *testing.T, s *Store) {
		for name, turns := range map[string][]turn{
			"a higher plan":    {{plan(ten), 20, 10}, {plan(fifteen), 20, 5}},
			"a lower plan":     {{plan(ten), 5, 5}, {plan(perDay(8)), 20, 3}},
			"a shorter period": {{plan(perDay(100)), 48, 48}, {plan(perHour(10)), 20, 8}},
			"a longer period":  {{plan(perHour(10)), 20, 10}, {plan(fifteen), 20, 5}},
			"back to a plan":   {{plan(ten), 10, 10}, {plan(perSecond), 1, 1}, {plan(ten), 1, 0}},
			"plans in turn": {
				{plan(ten), 4, 4}, {plan(fifteen), 4, 4}, {plan(ten), 4, 2}, {plan(fifteen), 20, 5},
			},
			"unrelated limits":     {{reads, 5, 5}, {writes, 10, 10}, {reads, 20, 5}, {writes, 20, 5}},
			"a plan for all kinds": {{reads, 5, 5}, {writesOfAPlan, 20, 10}},
			"a limit for writes, and for the reads of another plan": {{reads, 5, 5}, {alsoOthersReads, 20, 15}},
			"an override": {{fixed(ten), 20, 10}, {override(ten, fifteen), 20, 5}},
			"its end":     {{override(ten, fifteen), 7, 7}, {fixed(ten), 20, 3}},
			"an instance that has not heard": {
				{override(ten, fifteen), 4, 4}, {fixed(ten), 4, 4}, {override(ten, perDay(14)), 1, 1},
				{fixed(ten), 4, 1}, {override(ten, fifteen), 20, 5},
			},
			"an override that keeps the limit": {
				{fixed(ten), 4, 4}, {override(ten, perSecond, ten), 4, 4}, {fixed(ten), 20, 2},
			},
			"tokens that were spent in vain": {
				{fixed(perHour(100), ten), 10, 10}, {fixed(perHour(100)), 40, 40},
				{Spec{Limits: []Limit{fifteen}, Changing: true, Replaced: []Limit{perHour(100), ten}}, 20, 5},
			},
			"one override of two rules": {{override(ten, fifteen), 9, 9}, {override(perHour(5), fifteen), 20, 6}},
		} {
			expectTurns(t, s, name, turns...)
		}
	})
}

func TestCarriedDebtLastsNoLongerThanTheOldRefill(t *testing.T) {
	onEither(t, func(t *testing.T, s *Store) {
		s.Add(s.Quota(plan(perDay(100_000))), s.Key("k"), 50_000)
		if d := s.Take(s.Quota(plan(perDay(24))), s.Key("k"), 1); d.RetryAfter.Round(time.Hour) != 13*time.Hour {
			t.Errorf("got %+v", d)
		}
	})
}

func TestRefundUnderAnOverrideReachesTheFixedBucket(t *testing.T) {
	onEither(t, func(t *testing.T, s *Store) {
		overridden := s.Quota(override(perDay(10), perDay(15)))
		s.Take(overridden, s.Key("k"), 8)
		s.Add(overridden, s.Key("k"), -7)
		expectTurns(t, s, "k", turn{fixed(perDay(10)), 20, 9})
	})
}

func TestLookUnderOtherLimitsChangesNothing(t *testing.T) {
	onEither(t, func(t *testing.T, s *Store) {
		expectTurns(t, s, "k", turn{plan(perDay(10)), 4, 4})
		seen := s.Add(s.Quota(plan(perDay(15))), s.Key("k"), 0)
		if last := s.LastLimits(s.Key("k")); seen[0].Remaining != 11 || len(last) != 1 || last[0] != perDay(10) {
			t.Errorf("saw %+v, and the last limits are %v", seen, last)
		}
	})
}

func TestRecordHasFormat1AndIsBounded(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	s, local, name := open(t, rdb), open(t, nil), "p:usage:{p:plan:"+keytext.Digest("k")+"}"
	expectTurns(t, s, "k", turn{plan(perDay(24)), 3, 3})
	record, life := rdb.Get(t.Context(), name).Val(), rdb.TTL(t.Context(), name).Val()
	format := regexp.MustCompile(`^1 24/86400000000000/24/60397977600=(\d+),0\*$`).FindStringSubmatch(record)
	if format == nil {
		t.Fatalf("the record is %q", record)
	}
	ticks, _ := strconv.Atoi(format[1])
	fullAt := time.Date(2017, 1, 1, 0, 0, ticks>>24, 0, time.UTC)
	if time.Until(fullAt).Round(time.Hour) != 3*time.Hour || life.Round(time.Hour) != 3*time.Hour {
		t.Errorf("full at %v, and kept for %v", fullAt, life)
	}

	for n := range 100 {
		expectTurns(t, s, "k", turn{plan(perDay(1000 + n)), 1, 1})
		expectTurns(t, local, "k", turn{plan(perDay(1000 + n)), 1, 1})
	}
	inRedis := strings.Count(rdb.Get(t.Context(), name).Val(), "=")
	if inProcess := len(local.local.records.Values()[0].entries); inRedis != maxEntries+1 || inProcess != maxEntries+1 {
		t.Errorf("%d entries in Redis, and %d in process", inRedis, inProcess)
	}
	expectTurns(t, s, "k", turn{plan(perDay(110)), 20, 7})
}

func TestBucketsOfTheLastReleaseAreInherited(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	s, bursty := open(t, rdb), Limit{Rate: 5, Period: 15 * time.Minute, Burst: 9}
	storePlan := func(key string) {
		s.Add(s.Quota(fixed(bursty)), s.Key(key), 4)
		s.Add(s.Quota(fixed(perDay(10))), s.Key(key), 7)
		rdb.Set(t.Context(), "p:plan:"+keytext.Digest(key), "1 1800000000000 5/15m burst 9,10/d", time.Hour)
	}
	for name, turns := range map[string][]turn{
		"the same plan": {{plan(bursty, perDay(10)), 20, 3}},
		"another":       {{plan(perDay(15)), 2, 2}, {plan(perDay(15)), 20, 6}},
		"its burst":     {{plan(bursty), 20, 5}},
	} {
		storePlan(name)
		if last := s.LastLimits(s.Key(name)); len(last) != 2 || last[0] != bursty {
			t.Errorf("the last limits are %v", last)
		}
		expectTurns(t, s, name, turns...)
	}

	storePlan("reset")
	if err := s.ResetAll(s.Key("reset"), nil, true); err != nil {
		t.Fatal(err)
	}
	expectTurns(t, s, "reset", turn{plan(perDay(10)), 20, 10})

	overridden := override(perDay(5), perDay(15))
	overridden.Inherited = []Limit{perDay(10)}
	s.Add(s.Quota(fixed(perDay(10))), s.Key("overridden"), 7)
	expectTurns(t, s, "overridden", turn{overridden, 20, 8})
}
