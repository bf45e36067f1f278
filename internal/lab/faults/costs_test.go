package faults

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	members "github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// The tests here count what an event costs a warm cache.

const warmRows = 10_000

// warmFleet is two instances that have cached every row. The database has no triggers.
type warmFleet struct {
	*cachetest.Fleet
	single
	relay *servers.Relay // the second instance's way to Redis
	ids   []int64

	reloads int64
	all     []*cachetest.Instance // also those that have been closed
}

func newWarmFleet(t *testing.T, rows int64, journal bool) *warmFleet {
	s, connect := single{testutil.Redis(t), t}, testutil.SQLite(t)
	f := &warmFleet{single: s, relay: servers.NewRelay(t, s.Addr), Fleet: &cachetest.Fleet{
		Connect: connect, Redis: testutil.Client(t, s.Addr), Truth: testutil.Connect(t, connect(), gorm.Config{}),
	}}
	cachetest.Seed(t, f.Truth, int(rows))
	if journal {
		cachetest.Check(t, cacheaside.InstallJournal(f.Truth))
	}
	for id := range rows {
		f.ids = append(f.ids, id+1)
	}
	f.Instances = []*cachetest.Instance{f.start(s.Addr), f.start(f.relay.Addr)}
	time.Sleep(5 * members.HeartbeatEvery) // the instances come to know of each other
	testutil.Eventually(t, "the cache is warm", func() bool { f.reloads = 0; f.readAll(); return f.reloads == 0 })
	return f
}

func (f *warmFleet) start(addr string) *cachetest.Instance {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	f.t.Cleanup(func() { rdb.Close() })
	db := testutil.Connect(f.t, f.Connect(), gorm.Config{})
	// A busy machine must not add outages of its own.
	in := cachetest.NewInstance(f.t, db, rdb, cacheaside.Options{Budget: 5 * budget})
	f.all = append(f.all, in)
	return in
}

func (f *warmFleet) readAll() {
	lookup := f.Instances[0].ByID
	before := lookup.Stats().Misses
	for some := range slices.Chunk(f.ids, 500) {
		cachetest.Must(lookup.GetMany(f.t.Context(), some))
	}
	f.reloads += lookup.Stats().Misses - before
}

func (f *warmFleet) scans() (scans int64) {
	for _, in := range f.all {
		for _, s := range in.Cache.Stats().Lookups {
			scans += s.FilterScans
		}
	}
	return scans
}

// write has each instance update a row, and insert one.
func (f *warmFleet) write(row int64) {
	for i, in := range f.Instances {
		id := row + int64(i)
		cachetest.Check(f.t, errors.Join(in.DB.Model(&cachetest.Item{ID: id}).Update("stock", -id).Error,
			in.DB.Create(&cachetest.Item{SKU: cachetest.SKU(-id)}).Error))
	}
}

// isSettled reports whether all instances use the cache, no other is a member, and no write intent is left.
func (f *warmFleet) isSettled() bool {
	ctx := f.t.Context()
	for _, in := range f.Instances {
		cachetest.Ready(f.t, in.Cache)
		before := in.ByID.Stats().Filtered
		_, _ = in.ByID.Get(ctx, -time.Now().UnixNano())
		if in.ByID.Stats().Filtered == before {
			return false
		}
	}
	state := strings.Join(f.Redis.HKeys(ctx, "ginshield:{cache}:state").Val(), " ")
	return strings.Count(state, "mark:") == len(f.Instances) && !strings.Contains(state, "intent:")
}

func (f *warmFleet) settle() {
	time.Sleep(2 * members.HeartbeatEvery) // by which all have noticed
	testutil.Eventually(f.t, "the fleet settles", f.isSettled)
}

func (f *warmFleet) stall(length time.Duration) int64 {
	f.Freeze()
	f.write(1)
	time.Sleep(length)
	f.Thaw()
	return 2
}

func (f *warmFleet) runWriter(w writer) (written int64) {
	if w.run(f.t, f.Fleet) != (w.Signal == syscall.SIGKILL) {
		f.t.Error("the writer did not end as planned")
	}
	return min(w.Row, 1) * rowsWritten
}

// events are the things that can happen to a warm fleet. Each returns the number of warm rows that it invalidates.
var events = map[string]func(f *warmFleet) int64{
	"instance killed after a commit": func(f *warmFleet) int64 {
		return f.runWriter(writer{Lookups: true, Row: 1, Signal: syscall.SIGKILL, AfterCommit: true})
	},
	"instance cut off and killed": func(f *warmFleet) int64 {
		return f.runWriter(writer{Lookups: true, CutOff: true, Row: 1, Signal: syscall.SIGKILL, AfterCommit: true})
	},
	"job with Close":          func(f *warmFleet) int64 { return f.runWriter(writer{Row: 1, Close: true}) },
	"job without Close":       func(f *warmFleet) int64 { return f.runWriter(writer{Row: 1}) },
	"job that writes nothing": func(f *warmFleet) int64 { return f.runWriter(writer{}) },
	"instance paused for 10 s": func(f *warmFleet) int64 {
		paused := writer{Lookups: true, Row: 1, Signal: syscall.SIGSTOP, AfterCommit: true, Close: true}
		process, wait := paused.start(f.t, f.Fleet)
		testutil.Eventually(f.t, "it has committed", func() bool {
			return f.Truth.Take(&cachetest.Item{}, 2).Error != nil
		})
		time.Sleep(10 * time.Second)
		cachetest.Check(f.t, process.Signal(syscall.SIGCONT))
		wait()
		return rowsWritten
	},
	"one instance cut off for 10 s": func(f *warmFleet) int64 {
		f.relay.Silent.Store(true)
		f.write(1)
		time.Sleep(10 * time.Second)
		f.write(3)
		f.relay.Silent.Store(false)
		return 4
	},
	"rolling restart": func(f *warmFleet) int64 {
		for i, old := range f.Instances {
			cachetest.Check(f.t, old.Cache.Close())
			f.Instances[i] = f.start(f.Addr)
			f.write(int64(1 + 2*i))
		}
		return 4
	},
	"transaction under db.Connection": func(f *warmFleet) int64 {
		cachetest.Check(f.t, f.Instances[1].DB.Connection(func(conn *gorm.DB) error {
			return conn.Transaction(func(tx *gorm.DB) error {
				err := tx.Model(&cachetest.Item{ID: 1}).Update("stock", -1).Error
				for range 5 {
					f.readAll()
					time.Sleep(time.Second)
				}
				return err
			})
		}))
		return 1
	},
	"stall of 2 s": func(f *warmFleet) int64 { return f.stall(2 * time.Second) },
	"Redis restarted with its data": func(f *warmFleet) int64 {
		f.do("config", "set", "save", "3600 1")
		f.Stop(syscall.SIGTERM)
		f.write(1)
		f.Restart()
		return 2
	},
	"FLUSHALL": func(f *warmFleet) int64 { f.write(1); f.do("flushall"); f.write(3); return warmRows },
	"Redis restarted empty": func(f *warmFleet) int64 {
		f.Kill()
		f.write(1)
		f.Restart()
		return warmRows
	},
}

func checkCost(t *testing.T, journal bool, event func(*warmFleet) int64) {
	t.Parallel()
	f := newWarmFleet(t, warmRows, journal)
	scans := f.scans()
	written := event(f)
	f.settle()
	f.readAll()
	cachetest.Check(t, f.Compare(keysOf(2)))
	t.Logf("%d reloads of %d, %d scans", f.reloads, warmRows, f.scans()-scans)
	if emptied := written == warmRows; f.reloads > written+warmRows/100 || f.scans() > scans && !emptied {
		t.Errorf("want %d reloads, and no scan unless that is all", written)
	}
}

func TestCostWithAJournal(t *testing.T) {
	t.Parallel()
	for name, event := range events {
		t.Run(name, func(t *testing.T) { checkCost(t, true, event) })
	}
}

func TestCostWithoutAJournal(t *testing.T) {
	t.Parallel()
	for _, name := range []string{
		"stall of 2 s", "rolling restart", "job with Close", "transaction under db.Connection",
	} {
		t.Run(name, func(t *testing.T) { checkCost(t, false, events[name]) })
	}
}

// The long outage has top-level tests, which start before any subtest. As subtests they could start last, and the
// package would then wait a minute for them alone.
func TestCostOfALongOutageWithAJournal(t *testing.T)    { checkCost(t, true, longOutage) }
func TestCostOfALongOutageWithoutAJournal(t *testing.T) { checkCost(t, false, longOutage) }

func longOutage(f *warmFleet) int64 { return f.stall(time.Minute) }
