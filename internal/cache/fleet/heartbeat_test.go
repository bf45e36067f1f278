package fleet

import (
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

// The catalog is tested with a feed, in package cache.

// instance is a Heartbeat that ticks only when the test says. It is its own Duties and Journal.
type instance struct {
	*Heartbeat
	t          *testing.T
	rdb        *redis.Client
	journal    bool
	committing bool
	hasReset   bool
	renewals   int
}

func (*instance) RequireRetry()                   {}
func (*instance) Retry() error                    { return nil }
func (in *instance) Idle() bool                   { return !in.committing }
func (*instance) Declare([]depend.Need) error     { return nil }
func (*instance) Retire([]depend.Need) error      { return nil }
func (*instance) ReadNeeds() error                { return nil }
func (*instance) Heard() (Progress, time.Time)    { return Progress{}, time.Now() }
func (*instance) InvalidateTables([]string) error { return nil }
func (*instance) EndOrphans([]string) error       { return nil }
func (*instance) WakePeers() error                { return nil }
func (*instance) HasTriggersOn(string) bool       { return false }
func (in *instance) Usable() bool                 { return in.journal }
func (*instance) CountJoin() (int64, bool)        { return 1, true }
func (*instance) Joins() (int64, bool)            { return 1, true }

func (in *instance) RenewIntents() error {
	in.renewals++
	return nil
}

func (in *instance) Reset() error {
	in.hasReset = true
	return in.rdb.HSet(in.t.Context(), in.Member.StateKey(), IncarnationField, "i").Err()
}

func (in *instance) trusted() bool { return in.Recovered(in.cfg.Redis.Outages()) }

func (in *instance) tickOnce() {
	if _, err := in.tick(); err != nil {
		in.t.Fatal(err)
	}
}

func (in *instance) step() {
	in.tickOnce()
	in.tickOnce()
}

func settle(all ...*instance) {
	for range 3 {
		for _, in := range all {
			in.step()
		}
	}
}

func join(t *testing.T, rdb *redis.Client) *instance { return joinWith(t, rdb, false) }

func joinWith(t *testing.T, rdb *redis.Client, journal bool) *instance {
	cfg := redisconn.Config{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet}
	conn, err := redisconn.New(rdb, cfg, redisconn.Needs{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	in := &instance{t: t, rdb: rdb, journal: journal}
	needs := NewNeeds(0)
	needs.OnChange = func() {}
	in.Heartbeat = NewHeartbeat(Config{
		Redis: conn, Needs: needs, Journal: in, Tasks: background.NewGroup(), Logger: testutil.Quiet,
	})
	in.duties = in
	in.established.Store(true) // its peers tick only when the test says
	in.step()
	in.hasReset = false // the first instance on a Redis resets it
	return in
}

func (in *instance) goSilent() {
	in.rdb.HSet(in.t.Context(), in.Member.keys.roll, "m:"+in.Member.ID, "1 0")
}

func TestNobodyCachesWhileTwoProtocolsShareAPrefix(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in := join(t, rdb)
	rdb.HSet(t.Context(), in.Member.keys.roll, "m:2.old", "9000000000000000 5", "beat", "5 0")
	in.step()
	if in.trusted() || !in.Mixed() || in.renewals == 0 || in.cfg.Needs.Catalog().Table("any") == nil {
		t.Error("it is trusted, or does not tell the other of its writes")
	}

	rdb.HDel(t.Context(), in.Member.keys.roll, "m:2.old")
	in.step()
	if !in.trusted() || !in.hasReset || rdb.HExists(t.Context(), in.Member.keys.roll, "beat").Val() {
		t.Errorf("afterwards trusted: %v, reset: %v", in.trusted(), in.hasReset)
	}
	if in.cfg.Needs.Catalog().Table("any") != nil {
		t.Error("it goes on publishing every table")
	}
}

func TestWhatCostsAReset(t *testing.T) {
	type event func(rdb *redis.Client, other *instance)
	ctx := t.Context()
	for name, c := range map[string]struct {
		event
		with, without bool // whether the cache is reset with a journal, and without one
	}{
		"an instance leaves":      {func(_ *redis.Client, other *instance) { other.Leave() }, false, false},
		"an instance joins":       {func(rdb *redis.Client, _ *instance) { join(t, rdb) }, false, false},
		"an instance goes silent": {func(_ *redis.Client, other *instance) { other.goSilent() }, false, true},
		"an instance closes during a commit": {func(_ *redis.Client, other *instance) {
			other.committing = true
			other.Leave()
			other.goSilent()
		}, false, true},
		"Redis loses its data": {func(rdb *redis.Client, _ *instance) { rdb.FlushAll(ctx) }, true, true},
		"Redis evicts the state": {func(rdb *redis.Client, other *instance) {
			rdb.Del(ctx, other.Member.keys.state)
		}, true, true},
		"Redis evicts the roll": {func(rdb *redis.Client, other *instance) {
			rdb.Del(ctx, other.Member.keys.roll)
		}, true, true},
		"Redis goes back in time": {func(rdb *redis.Client, other *instance) {
			rdb.HIncrBy(ctx, other.Member.StateKey(), markField+other.Member.ID, -1)
			other.step()
		}, true, true},
		"an unknown server holds the roll": {func(rdb *redis.Client, other *instance) {
			rdb.HSet(ctx, other.Member.keys.roll, "s:server", "x")
		}, true, true},
	} {
		for journal, want := range map[bool]bool{true: c.with, false: c.without} {
			rdb := testutil.Client(t, testutil.Redis(t).Addr)
			in, other := joinWith(t, rdb, journal), joinWith(t, rdb, journal)
			other.step()
			in.step()
			c.event(rdb, other)
			in.step()
			if c.with {
				settle(other, in)
			}
			if got := in.hasReset || other.hasReset; got != want || !in.trusted() {
				t.Errorf("%s, journal %v: reset %v, trusted %v", name, journal, got, in.trusted())
			}
		}
	}
}

func TestAfterAnOutageTrustWaitsForEveryInstance(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in, other := join(t, rdb), join(t, rdb)
	in.cfg.Redis.Trip(fmt.Errorf("no answer in %v", time.Second))
	testutil.Eventually(t, "Redis is back", in.cfg.Redis.Up)
	in.step()
	if in.trusted() {
		t.Error("trusted before the other has been heard")
	}
	other.step()
	in.step()
	if !in.trusted() {
		t.Error("not trusted afterwards")
	}
}
