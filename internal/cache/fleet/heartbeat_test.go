package fleet

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

var (
	byID  = depend.Need{Role: depend.GiveKeys, Table: "items", Column: "id"}
	bySKU = depend.Need{Role: depend.AnnounceKeys, Table: "items", Column: "sku"}
)

// cost is the widest reset that an instance has asked for.
type cost int

const (
	nothing cost = iota
	entries
	everything
)

// instance is a Heartbeat whose ticks the test takes. It is its own Duties and Journal.
type instance struct {
	*Heartbeat
	t            *testing.T
	rdb          *redis.Client
	journal      bool
	committing   bool
	cost         cost
	filtersReset []string
}

func (*instance) RequireRetry()                   {}
func (*instance) Retry() error                    { return nil }
func (in *instance) Idle() bool                   { return !in.committing }
func (*instance) InvalidateTables([]string) error { return nil }
func (*instance) OnView(View, time.Time) error    { return nil }
func (*instance) WakePeers() error                { return nil }
func (*instance) HasTriggersOn(string) bool       { return false }
func (in *instance) Usable() bool                 { return in.journal }
func (*instance) CountJoin() (int64, bool)        { return 1, true }
func (*instance) Joins() (int64, bool)            { return 1, true }

func (in *instance) Reset(extent Reset) error {
	in.cost = max(in.cost, map[Reset]cost{ResetEntries: entries, ResetAll: everything}[extent])
	return in.rdb.HSet(in.t.Context(), in.Member.StateKey(), IncarnationField, "i").Err()
}

func (in *instance) ResetFilter(_, column string) error {
	in.filtersReset = append(in.filtersReset, column)
	return nil
}

func (in *instance) trusted() bool { return in.Recovered(in.cfg.Redis.Outages()) }

func (in *instance) stamp(need depend.Need) depend.Stamp {
	stamps, _ := in.cfg.Needs.stamps([]depend.Need{need})
	return stamps[0]
}

func (in *instance) knowsItems() bool { return in.cfg.Needs.Catalog().Table("items") != nil }

func (in *instance) tickOnce() {
	if _, err := in.tick(); err != nil {
		in.t.Fatal(err)
	}
}

func (in *instance) step() {
	in.tickOnce()
	in.tickOnce()
}

func (in *instance) declare(needs ...depend.Need) {
	in.cfg.Needs.Declare(needs)
	in.step()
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
	conn, err := redisconn.New(rdb, redisconn.Config{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet}, redisconn.Needs{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	in, needs := &instance{t: t, rdb: rdb, journal: journal}, NewNeeds(0)
	needs.OnGrowth = func() {}
	in.Heartbeat = NewHeartbeat(Config{Redis: conn, Needs: needs, Journal: in, Tasks: background.NewGroup(), Logger: testutil.Quiet})
	in.duties = in
	in.established.Store(true) // its peers tick only when the test says
	in.step()
	in.cost = nothing // the first instance on a Redis resets it
	return in
}

func (in *instance) goSilent() {
	in.rdb.HSet(in.t.Context(), in.Member.keys.roll, "m:"+in.Member.ID, "1 0")
}

func TestNeedIsMetOnlyWhenEveryWriterKnowsIt(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	reader, worker := join(t, rdb), join(t, rdb)
	reader.declare(byID)
	if reader.stamp(byID) != 0 {
		t.Error("met before the worker has heard")
	}
	worker.step()
	reader.step()
	if reader.stamp(byID) == 0 || !worker.knowsItems() || reader.cost+worker.cost > nothing {
		t.Errorf("its stamp is %d; the worker knows %v", reader.stamp(byID), worker.cfg.Needs.Catalog().Tables)
	}
}

func TestNobodyCachesWhileTwoProtocolsShareAPrefix(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in := join(t, rdb)
	rdb.HSet(t.Context(), in.Member.keys.roll, "m:2.old", "9000000000000000 5", "beat", "5 0")
	in.step()
	if in.trusted() || !in.Mixed() {
		t.Error("it is trusted")
	}

	rdb.HDel(t.Context(), in.Member.keys.roll, "m:2.old")
	in.step()
	if !in.trusted() || in.cost != everything || rdb.HExists(t.Context(), in.Member.keys.roll, "beat").Val() {
		t.Errorf("afterwards trusted: %v, at the cost %v", in.trusted(), in.cost)
	}
}

func TestWhatCostsAReset(t *testing.T) {
	type event func(rdb *redis.Client, other *instance)
	ctx := t.Context()
	for name, c := range map[string]struct {
		event
		with, without cost // a journal
	}{
		"an instance leaves":      {func(_ *redis.Client, other *instance) { other.Leave() }, nothing, nothing},
		"an instance joins":       {func(rdb *redis.Client, _ *instance) { join(t, rdb) }, nothing, nothing},
		"an instance goes silent": {func(_ *redis.Client, other *instance) { other.goSilent() }, nothing, everything},
		"an instance closes during a commit": {func(_ *redis.Client, other *instance) {
			other.committing = true
			other.Leave()
			other.goSilent()
		}, nothing, everything},
		"Redis loses its data":   {func(rdb *redis.Client, _ *instance) { rdb.FlushAll(ctx) }, entries, entries},
		"Redis evicts the state": {func(rdb *redis.Client, other *instance) { rdb.Del(ctx, other.Member.keys.state) }, entries, entries},
		"Redis evicts the roll":  {func(rdb *redis.Client, other *instance) { rdb.Del(ctx, other.Member.keys.roll) }, entries, entries},
		"Redis evicts the catalog": {func(rdb *redis.Client, other *instance) {
			rdb.Del(ctx, other.Member.keys.catalog)
		}, entries, entries},
		"Redis goes back in time": {func(rdb *redis.Client, other *instance) {
			rdb.HIncrBy(ctx, other.Member.StateKey(), markField+other.Member.ID, -1)
			other.step()
		}, entries, entries},
		"an unknown server holds the roll": {func(rdb *redis.Client, other *instance) {
			rdb.HSet(ctx, other.Member.keys.roll, "s:server", "x")
		}, entries, entries},
	} {
		for journal, want := range map[bool]cost{true: c.with, false: c.without} {
			rdb := testutil.Client(t, testutil.Redis(t).Addr)
			in, other := joinWith(t, rdb, journal), joinWith(t, rdb, journal)
			other.declare(byID)
			in.step()
			c.event(rdb, other)
			in.step()
			if want == entries {
				settle(other, in)
			}
			if got := max(in.cost, other.cost); got != want || !in.trusted() || !in.knowsItems() {
				t.Errorf("%s, journal %v: cost %d, trusted %v, catalog %v", name, journal, got, in.trusted(), in.knowsItems())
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

func TestNeedThatNobodyRenewsIsRetiredAndComesBackWithAnotherStamp(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	server, job := join(t, rdb), join(t, rdb)
	server.declare(byID)
	job.declare(byID, bySKU)
	settle(server, job)
	kept, retired := server.stamp(byID), job.stamp(bySKU)
	job.Leave()
	for _, need := range rdb.ZRange(t.Context(), server.Member.keys.deadlines, 0, -1).Val() {
		rdb.ZAdd(t.Context(), server.Member.keys.deadlines, redis.Z{Score: 1, Member: need})
	}

	server.renewedAt -= renewEvery.Microseconds()
	settle(server)
	columns := server.cfg.Needs.Catalog().Table("items").Columns
	if len(columns) != 1 || server.stamp(byID) != kept || !slices.Equal(server.filtersReset, []string{"sku"}) || server.cost > nothing {
		t.Errorf("the catalog has %+v, and the filters of %v were reset", columns, server.filtersReset)
	}
	server.declare(bySKU)
	if got := server.stamp(bySKU); got <= retired {
		t.Errorf("the stamp %d, and then %d", retired, got)
	}
}

// traffic returns the bytes that Redis has read and written during work.
func traffic(t *testing.T, rdb *redis.Client, work func()) (bytes int64) {
	rdb.ConfigResetStat(t.Context())
	work()
	stats := rdb.InfoMap(t.Context(), "stats").Val()["Stats"]
	return number(stats["total_net_input_bytes"]) + number(stats["total_net_output_bytes"])
}

func TestCatalogsSizeDoesNotAddToAHeartbeatOrToANewNeed(t *testing.T) {
	costs := func(tables int) (idle, growing int64) {
		rdb := testutil.Client(t, testutil.Redis(t).Addr)
		all := []*instance{join(t, rdb), join(t, rdb), join(t, rdb), join(t, rdb)}
		for _, in := range all {
			for n := range tables {
				in.cfg.Needs.Declare([]depend.Need{{Role: depend.GiveValues, Table: fmt.Sprint("table", n), Column: "id"}})
			}
		}
		settle(all...)
		idle = traffic(t, rdb, func() { settle(all...) })
		all[0].cfg.Needs.Declare([]depend.Need{byID})
		growing = traffic(t, rdb, func() { settle(all...) })
		if !all[3].knowsItems() || len(all[3].cfg.Needs.Catalog().Tables) != tables+1 || len(all[3].cfg.Needs.waiting()) > 0 {
			t.Error("the catalog has not spread")
		}
		return idle, growing
	}
	smallIdle, smallGrowing := costs(5)
	largeIdle, largeGrowing := costs(500)
	if smallIdle == 0 || largeIdle > smallIdle*11/10 || largeGrowing > smallGrowing*11/10 {
		t.Errorf("%d and %d bytes with 5 tables, and %d and %d with 500", smallIdle, smallGrowing, largeIdle, largeGrowing)
	}
}
