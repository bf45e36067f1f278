package faults

import (
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// single is one Redis and the means to harm it.
type single struct {
	*testutil.Server
	t *testing.T
}

func (s single) do(args ...any) {
	admin := redis.NewClient(&redis.Options{Addr: s.Addr})
	defer admin.Close()
	cachetest.Check(s.t, admin.Do(s.t.Context(), args...).Err())
}

// during changes one of Redis's settings to value for a phase, and then back to normal.
func (s single) during(setting, value, normal string) {
	s.do("config", "set", setting, value)
	time.Sleep(phase)
	s.do("config", "set", setting, normal)
}

func (s single) repeat(args ...any) {
	for range 6 {
		s.do(args...)
		time.Sleep(phase / 6)
	}
}

func TestOneRedis(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(s single){
		"restart empty": func(s single) { s.Kill(); time.Sleep(phase); s.Restart() },
		"restart from an older snapshot": func(s single) {
			s.do("save")
			time.Sleep(phase / 2)
			s.Restart()
		},
		"SIGSTOP":       func(s single) { s.Freeze(); time.Sleep(2 * blocked); s.Thaw() },
		"brief SIGSTOP": func(s single) { s.Freeze(); time.Sleep(3 * budget); s.Thaw() },
		"FLUSHALL":      func(s single) { s.repeat("flushall") },
		"SCRIPT FLUSH":  func(s single) { s.repeat("script", "flush") },
		"eviction": func(s single) {
			s.do("config", "set", "maxmemory-policy", "allkeys-random")
			s.do("config", "set", "maxmemory", "4mb")
			for range 6 { // the DEL lets the script go on when eviction cannot free enough
				const fill = "redis.call('del', 'junk') for i = 1, 300 do " +
					"redis.call('set', 'junk' .. math.random(1e9) .. ARGV[1], string.rep('x', 10000)) end return 1"
				s.do("eval", fill, 0, time.Now().UnixNano())
				time.Sleep(phase / 6)
			}
			s.do("config", "set", "maxmemory", "0")
		},
		"out of memory":  func(s single) { s.during("maxmemory", "1", "0") },
		"writes refused": func(s single) { s.during("min-replicas-to-write", "1", "0") },
		"writes paused":  func(s single) { s.do("client", "pause", phase.Milliseconds(), "write"); time.Sleep(phase) },
	} {
		for database, c := range map[string]conditions{"journal": {}, "no journal": {noJournal: true}} {
			c.readsOutlastWrites = name == "writes refused" || name == "writes paused"
			t.Run(name+", "+database, func(t *testing.T) {
				t.Parallel()
				s := single{testutil.Redis(t), t}
				survive(t, clientsOf(s.Addr), c, func(*fleet) { fault(s) })
			})
		}
	}
}

func TestBusyRedisDoesNotTrip(t *testing.T) {
	s := testutil.Redis(t)
	f := survive(t, clientsOf(s.Addr), conditions{}, func(*fleet) {
		for range 40 {
			s.Freeze()
			time.Sleep(budget / 5)
			s.Thaw()
			time.Sleep(5 * time.Millisecond)
		}
	})
	f.expectNoLogOf(logTripped)
}

func TestSilentLink(t *testing.T) {
	t.Parallel()
	for name, alone := range map[string]bool{"every instance": false, "one instance": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := testutil.Redis(t)
			relay := servers.NewRelay(t, s.Addr)
			client := clientsOf(relay.Addr)
			if alone {
				client = firstAndRest(client, clientsOf(s.Addr))
			}
			f := survive(t, client, conditions{lossy: alone}, func(*fleet) {
				relay.Silent.Store(true)
				time.Sleep(2 * blocked)
				relay.Silent.Store(false)
			})
			if !f.sawDegraded.Load() {
				t.Error("the fault did not show in Stats")
			}
		})
	}
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	s := servers.NewSentinel(t, 500*time.Millisecond)
	client := func() redis.UniversalClient { return redis.NewFailoverClient(servers.FailoverOptions(s.Addr)) }
	survive(t, client, conditions{lossy: true}, func(*fleet) { s.Master.Kill(); time.Sleep(phase) })
}

func TestStartWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	s := testutil.Redis(t)
	s.Kill()
	f := newFleet(t, clientsOf(s.Addr), true)
	f.history.Run(f.caches(), 1, func() bool { return f.history.Ops.Load() < 300 })
	s.Restart()
	stop := f.startLoad()
	defer stop()
	f.awaitRecovery()
	stop()
	f.history.Verify(t)
}

func TestMemcachedBesideRedis(t *testing.T) {
	t.Parallel()
	mc, rdb, connect := testutil.Memcached(t), testutil.Client(t, testutil.Redis(t).Addr), newDatabase(t, false)
	var caches []*cachetest.Instance
	for range instances {
		db := testutil.Connect(t, connect(), gorm.Config{})
		opts := cacheaside.Options{Budget: budget, Memcached: memcache.New(mc.Addr)}
		caches = append(caches, cachetest.NewInstance(t, db, rdb, opts))
	}
	f := &fleet{t: t, history: cachetest.NewHistory()}
	for _, fault := range []func(){func() {}, mc.Freeze, mc.Thaw, mc.Kill, mc.Restart} {
		fault()
		until := time.Now().Add(phase)
		f.history.Run(caches, 2, func() bool { return f.more() && time.Now().Before(until) })
	}
	f.history.Verify(t)
	testutil.Eventually(t, "it recovers", func() bool { return !caches[0].Cache.Stats().Degraded })
	if entries := testutil.Keys(t, rdb, "*:e:*"); len(entries) > 0 || caches[0].ByID.Stats().Hits == 0 {
		t.Errorf("%d entries in Redis; %+v", len(entries), caches[0].Cache.Stats())
	}
}

func TestIntentLostBeforeACommitThatCannotBeSeen(t *testing.T) {
	t.Parallel()
	s := single{testutil.Redis(t), t}
	f := newFleet(t, clientsOf(s.Addr), false)
	writer, reader := f.apps[0], f.apps[1]
	f.awaitRecovery()
	cachetest.Check(t, writer.DB.Connection(func(conn *gorm.DB) error {
		return conn.Transaction(func(tx *gorm.DB) error {
			err := tx.Model(&cachetest.Item{ID: 8}).Update("stock", 0).Error
			s.do("flushall")
			time.Sleep(phase)
			f.awaitRecovery()
			reader.stock(8)
			return err
		})
	}))
	if reader.stock(8) != 0 {
		t.Error("the old row was served")
	}
}
