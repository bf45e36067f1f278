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
	pending     bool
	flushes     int
	invalidated []Table
}

func (in *instance) RequireFlush()      { in.pending = true }
func (in *instance) FlushPending() bool { return in.pending }
func (in *instance) Flush() error       { in.pending, in.flushes = false, in.flushes+1; return nil }

func (in *instance) InvalidateTables(c *Catalog) error {
	for _, t := range c.Tables {
		in.invalidated = append(in.invalidated, *t)
	}
	return nil
}

func (in *instance) step() {
	for range 2 {
		if _, err := in.tick(); err != nil {
			in.t.Fatal(err)
		}
	}
}

func (in *instance) declare(items ...Item) *Declaration {
	d, _ := in.declarations.add(items)
	in.step()
	return d
}

func join(t *testing.T, rdb *redis.Client) *instance {
	conn, err := redisconn.New(rdb, redisconn.Config{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet}, "test")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	in := &instance{t: t}
	in.Heartbeat = NewHeartbeat(Config{
		Redis: conn, Servers: breaker.Group{conn.Breaker}, Invalidator: in, WakePeers: func() error { return nil },
		Tasks: background.NewGroup(), Logger: testutil.Quiet,
	})
	in.step()
	in.flushes = 0 // the first instance on a Redis flushes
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
	if reader.step(); !d.Ready() || worker.Catalog().Tables["items"] == nil || reader.flushes+worker.flushes > 0 {
		t.Errorf("ready %v; the worker knows %v", d.Ready(), worker.Catalog().Tables)
	}
}

func TestWhatCostsAFlush(t *testing.T) {
	for name, c := range map[string]struct {
		event   func(rdb *redis.Client, other *instance)
		flushes bool
	}{
		"an instance leaves":                  {func(_ *redis.Client, other *instance) { other.Leave(false) }, false},
		"an instance joins":                   {func(rdb *redis.Client, _ *instance) { join(t, rdb) }, false},
		"an instance goes silent":             {func(rdb *redis.Client, other *instance) { expire(t, rdb, other.member.id) }, true},
		"an instance closes during a commit":  {func(rdb *redis.Client, other *instance) { other.Leave(true); expire(t, rdb, other.member.id) }, true},
		"Redis loses its data":                {func(rdb *redis.Client, _ *instance) { rdb.FlushAll(t.Context()) }, true},
		"another server holds the membership": {func(rdb *redis.Client, _ *instance) { rdb.HSet(t.Context(), key, "server", "x") }, true},
	} {
		rdb := testutil.Client(t, testutil.Redis(t).Addr)
		in, other := join(t, rdb), join(t, rdb)
		other.declare(byID)
		in.step()
		c.event(rdb, other)
		if in.step(); (in.flushes > 0) != c.flushes || !in.Trusted() || in.Catalog().Tables["items"] == nil {
			t.Errorf("%s: %d flushes, trusted %v, catalog %v", name, in.flushes, in.Trusted(), in.Catalog().Tables)
		}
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
	job.Leave(false)
	expire(t, rdb, `"near"`)
	expire(t, rdb, `"sku"`)

	server.step()
	if want := []Column{{Name: "id"}, bySKU.Column}; len(server.invalidated) != 1 || !slices.Equal(server.invalidated[0].Columns, want) || server.flushes > 0 {
		t.Errorf("%d flushes, and invalidated %+v", server.flushes, server.invalidated)
	}
	if fields := fmt.Sprint(rdb.HKeys(t.Context(), key).Val()); strings.Count(fields, "i:{") != 1 {
		t.Errorf("left: %s", fields)
	}
}

func TestItemThatIsDeclaredWhileRetiredIsCleanedUpFirst(t *testing.T) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	job := join(t, rdb)
	rdb.HSet(t.Context(), key, `i:{"table":"items","column":"sku","keyed":true,"filtered":true}`, "5 0")
	d := job.declare(bySKU)
	if job.step(); !d.Ready() || len(job.invalidated) != 1 || job.flushes > 0 {
		t.Errorf("ready %v, %d flushes, invalidated %+v", d.Ready(), job.flushes, job.invalidated)
	}
}
