package cluster

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/testutil"
)

const key = "p:{cache}:roll"

var (
	byID  = Item{Table: "items", Column: Column{Name: "id", Keyed: true}}
	bySKU = Item{Table: "items", Column: Column{Name: "sku", Keyed: true, Filtered: true}}
)

// instance is a Heartbeat whose ticks the test takes, and the invalidations that it asked for.
type instance struct {
	*Heartbeat
	t           *testing.T
	journal     bool
	committing  bool
	owed        Flush
	flushed     Flush
	fences      int
	replayed    []string
	invalidated []Table
}

func (in *instance) RequireRetry(flush Flush) { in.owed = max(in.owed, flush) }
func (in *instance) Pending() bool            { return in.owed != NoFlush }
func (in *instance) Retry() error {
	in.owed, in.flushed = NoFlush, max(in.flushed, in.owed)
	return nil
}
func (in *instance) Replay(set string) error { in.replayed = append(in.replayed, set); return nil }
func (in *instance) CommitsInProgress() bool { return in.committing }

func (*instance) ExtendUntracked()    {}
func (in *instance) Fence(bool) error { in.fences++; return nil }

func (*instance) HasTriggersOn(string) bool { return false }
func (in *instance) Usable() bool           { return in.journal }
func (*instance) CaughtUp(uint64) bool      { return true }
func (*instance) CountJoin() (int64, bool)  { return 1, true }
func (*instance) Joins() (int64, bool)      { return 1, true }

func (in *instance) InvalidateTables(c *Catalog) error {
	for _, t := range c.Tables {
		in.invalidated = append(in.invalidated, *t)
	}
	return nil
}

func (in *instance) tickOnce() {
	if _, err := in.tick(); err != nil {
		in.t.Fatal(err)
	}
}

func (in *instance) step() {
	in.tickOnce()
	in.tickOnce()
}

func (in *instance) declare(items ...Item) *Declaration {
	d, _ := in.declarations.add(items)
	in.step()
	return d
}

func join(t *testing.T, rdb *redis.Client) *instance { return joinWith(t, rdb, false) }

func joinWith(t *testing.T, rdb *redis.Client, journal bool) *instance {
	conn, err := redisconn.New(rdb, redisconn.Config{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet}, redisconn.Needs{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	in := &instance{t: t, journal: journal}
	in.Heartbeat = NewHeartbeat(Config{
		Redis: conn, Servers: breaker.Group{conn.Breaker}, Journal: in, OnView: func(View, time.Time) {}, WakePeers: func() error { return nil },
		Tasks: background.NewGroup(), Logger: testutil.Quiet,
	})
	in.invalidator = in
	in.established.Store(true) // its peers tick only when the test says
	in.step()
	in.flushed = NoFlush // the first instance on a Redis flushes
	return in
}

// expire moves the deadline of the fields that hold some text into the past.
func expire(t *testing.T, rdb *redis.Client, text string) {
	for field, value := range rdb.HGetAll(t.Context(), key).Val() {
		if _, added, _ := strings.Cut(value, " "); strings.Contains(field, text) {
			rdb.HSet(t.Context(), key, field, fmt.Sprint(rdb.Time(t.Context()).Val().UnixMicro()-1, " ", added))
		}
	}
}

func TestLookupIsReadyOnlyWhenEveryWriterKnowsIt(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	reader, worker := join(t, rdb), join(t, rdb)
	d := reader.declare(byID)
	if d.Ready() {
		t.Error("ready before the worker has heard")
	}
	worker.step()
	if reader.step(); !d.Ready() || worker.Catalog().Tables["items"] == nil || reader.flushed+worker.flushed > 0 {
		t.Errorf("ready %v; the worker knows %v", d.Ready(), worker.Catalog().Tables)
	}
}

func TestNobodyCachesWhileTwoProtocolsShareAPrefix(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in, other := settledPair(t, rdb)
	other.Leave()
	other.member.id = "1." + other.member.id
	other.step()
	in.step()
	if in.Trusted() || in.fences == 0 {
		t.Errorf("trusted: %v, after %d fences", in.Trusted(), in.fences)
	}

	other.Leave()
	in.flushed = NoFlush
	in.step()
	if !in.Trusted() || in.flushed != FlushAll {
		t.Errorf("afterwards trusted: %v, flushed: %v", in.Trusted(), in.flushed)
	}
}

func TestWhatCostsAFlush(t *testing.T) {
	type event func(rdb *redis.Client, other *instance)
	silence := func(rdb *redis.Client, other *instance) { expire(t, rdb, "m:"+other.ID()) }
	records := func(in *instance) string { return in.member.keysOf(in.ID())[1] }
	for name, c := range map[string]struct {
		event
		with, without Flush // a journal
	}{
		"an instance leaves":      {func(_ *redis.Client, other *instance) { other.Leave() }, NoFlush, NoFlush},
		"an instance joins":       {func(rdb *redis.Client, _ *instance) { join(t, rdb) }, NoFlush, NoFlush},
		"an instance goes silent": {silence, NoFlush, FlushAll},
		"an instance closes during a commit": {func(rdb *redis.Client, other *instance) {
			other.committing = true
			other.Leave()
			silence(rdb, other)
		}, NoFlush, FlushAll},
		"an instance goes silent, and its records are evicted": {func(rdb *redis.Client, other *instance) {
			rdb.Del(t.Context(), records(other))
			silence(rdb, other)
		}, FlushAll, FlushAll},
		"Redis loses its data": {func(rdb *redis.Client, _ *instance) { rdb.FlushAll(t.Context()) }, FlushEntries, FlushEntries},
		"Redis goes back in time": {func(rdb *redis.Client, other *instance) {
			rdb.HIncrBy(t.Context(), records(other), "mark", -1)
			other.step()
		}, FlushEntries, FlushEntries},
		"an unknown server holds the membership": {func(rdb *redis.Client, _ *instance) { rdb.HSet(t.Context(), key, "server", "x") }, FlushEntries, FlushEntries},
	} {
		for journal, want := range map[bool]Flush{true: c.with, false: c.without} {
			rdb := testutil.Client(t, testutil.Redis(t).Addr)
			in, other := joinWith(t, rdb, journal), joinWith(t, rdb, journal)
			other.declare(byID)
			in.step()
			c.event(rdb, other)
			if in.step(); max(in.flushed, other.flushed) != want || !in.Trusted() || in.Catalog().Tables["items"] == nil {
				t.Errorf("%s, journal %v: flush %d, trusted %v, catalog %v", name, journal, in.flushed, in.Trusted(), in.Catalog().Tables)
			}
		}
	}
}

func TestRecordsOfAnInstanceThatIsGoneAreReplayedOnceAndDeleted(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in, other := joinWith(t, rdb, true), joinWith(t, rdb, true)
	for _, name := range []string{"finished", "unfinished"} {
		if recorded, err := other.Record(other.cfg.Redis, name, name+" rows", redisconn.Calls{}); !recorded || err != nil {
			t.Fatal(recorded, err)
		}
	}
	if _, err := other.Record(other.cfg.Redis, "finished", "", redisconn.Calls{}); err != nil {
		t.Fatal(err)
	}
	expire(t, rdb, "m:"+other.ID())
	in.step()
	if left := testutil.Keys(t, rdb, "*records*"); fmt.Sprint(in.replayed) != "[unfinished rows]" || len(left) != 1 {
		t.Errorf("replayed %q, and left %q", in.replayed, left)
	}
	if recorded, _ := other.Record(other.cfg.Redis, "late", "rows", redisconn.Calls{}); recorded {
		t.Error("it recorded a change where nobody will look")
	}
	other.lease.Load().asked = time.Now().Add(-Timeout)
	if other.step(); other.flushed+in.flushed != NoFlush || !other.Trusted() {
		t.Errorf("its return cost flushes %d and %d", in.flushed, other.flushed)
	}
}

func TestAfterAnOutageTrustWaitsForEveryInstance(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in, other := join(t, rdb), join(t, rdb)
	in.cfg.Redis.Trip(fmt.Errorf("no answer in %v", time.Second))
	testutil.Eventually(t, "Redis is back", in.cfg.Redis.Up)
	if in.step(); in.Trusted() {
		t.Error("trusted before the other has been heard")
	}
	other.step()
	if in.step(); !in.Trusted() {
		t.Error("not trusted afterwards")
	}
}

func TestRetiredItemInvalidatesOnlyWhatNobodyElseCachesAndIsDeleted(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	server, job := join(t, rdb), join(t, rdb)
	server.declare(byID)
	nearID := byID
	nearID.Near = true
	job.declare(nearID, bySKU)
	job.Leave()
	expire(t, rdb, `"near"`)
	expire(t, rdb, `"sku"`)

	server.step()
	if want := []Column{{Name: "id"}, bySKU.Column}; len(server.invalidated) != 1 || !slices.Equal(server.invalidated[0].Columns, want) || server.flushed > 0 {
		t.Errorf("%d flushes, and invalidated %+v", server.flushed, server.invalidated)
	}
	if fields := fmt.Sprint(rdb.HKeys(t.Context(), key).Val()); strings.Count(fields, "i:{") != 1 {
		t.Errorf("left: %s", fields)
	}
}

func TestItemThatIsDeclaredWhileRetiredIsCleanedUpFirst(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	job := join(t, rdb)
	rdb.HSet(t.Context(), key, `i:{"table":"items","column":"sku","keyed":true,"filtered":true}`, "5 0", "beat", "1 0")
	d := job.declare(bySKU)
	if job.step(); !d.Ready() || len(job.invalidated) != 1 || job.flushed > 0 {
		t.Errorf("ready %v, %d flushes, invalidated %+v", d.Ready(), job.flushed, job.invalidated)
	}
}

// settledPair returns two instances that have no news, of which the second has just gone through the hash.
func settledPair(t *testing.T, rdb *redis.Client) (in, other *instance) {
	in, other = join(t, rdb), join(t, rdb)
	other.declare(bySKU)
	for range 2 {
		in.step()
		other.step()
	}
	return in, other
}

func TestHeartbeatWithoutNewsDoesNotGoThroughTheHash(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in, _ := settledPair(t, rdb)
	before := in.View()
	rdb.ConfigResetStat(t.Context())
	in.tickOnce()
	if stats := rdb.Info(t.Context(), "commandstats").Val(); strings.Contains(stats, "hgetall") {
		t.Error(stats)
	}
	if v := in.View(); v.Now <= before.Now || v.mark != before.mark+1 || len(v.Members) != 2 || len(v.items) != 1 {
		t.Errorf("%+v, and then %+v", before, v)
	}
}

func TestBriefHeartbeatHearsNewsAtOnce(t *testing.T) {
	for name, add := range map[string]func(*redis.Client, *instance){
		"from this release": func(_ *redis.Client, other *instance) { other.declare(byID) },
		"from the last one": func(rdb *redis.Client, _ *instance) {
			rdb.HSet(t.Context(), key, `i:{"table":"items","column":"id","keyed":true}`, "9000000000000000 5", "beat", "5 0")
		},
	} {
		rdb := testutil.Client(t, testutil.Redis(t).Addr)
		in, other := settledPair(t, rdb)
		add(rdb, other)
		if in.tickOnce(); len(in.View().items) != 2 {
			t.Errorf("it has not heard of an item %s", name)
		}
	}
}

func TestItemsAreRenewedWithoutNews(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	in := join(t, rdb)
	in.declare(byID)
	in.step()
	deadline := func() string {
		return rdb.HGet(t.Context(), key, `i:{"table":"items","column":"id","keyed":true}`).Val()
	}
	before := deadline()
	in.member.toldAt -= fullEvery.Microseconds()
	if in.step(); deadline() <= before {
		t.Errorf("%q, and then %q", before, deadline())
	}
}
