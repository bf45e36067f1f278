package faults

import (
	"errors"
	"sync"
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

func clientsOf(addr string) func() redis.UniversalClient {
	return func() redis.UniversalClient { return redis.NewClient(&redis.Options{Addr: addr}) }
}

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

// during keeps a setting for a phase.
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
			s.do("config", "set", "maxmemory-policy", "allkeys-random", "maxmemory", "4mb")
			for range 6 { // the DEL lets the script go on when eviction cannot free enough
				s.do("eval", "redis.call('del', 'junk') for i = 1, 300 do redis.call('set', 'junk' .. math.random(1e9) .. ARGV[1], string.rep('x', 10000)) end return 1", 0, time.Now().UnixNano())
				time.Sleep(phase / 6)
			}
			s.do("config", "set", "maxmemory", "0")
		},
		"out of memory":  func(s single) { s.during("maxmemory", "1", "0") },
		"writes refused": func(s single) { s.during("min-replicas-to-write", "1", "0") },
		"writes paused":  func(s single) { s.do("client", "pause", phase.Milliseconds(), "write"); time.Sleep(phase) },
	} {
		for database, c := range map[string]conditions{"journal": {}, "no journal": {noJournal: true}} {
			t.Run(name+", "+database, func(t *testing.T) {
				s := single{testutil.Redis(t), t}
				survive(t, clientsOf(s.Addr), c, func() { fault(s) })
			})
		}
	}
}

func TestBusyRedisDoesNotTrip(t *testing.T) {
	s := single{testutil.Redis(t, "--enable-debug-command", "local"), t}
	f := survive(t, clientsOf(s.Addr), conditions{}, func() {
		for range 40 {
			s.do("debug", "sleep", "0.02")
			time.Sleep(5 * time.Millisecond)
		}
	})
	if fallbacks := f.guards[0].Stats().Limiter.Fallbacks; fallbacks > 0 || f.sawDegraded.Load() {
		t.Errorf("it tripped: %d fallbacks", fallbacks)
	}
}

func TestSilentLink(t *testing.T) {
	for name, cutOff := range map[string]int{"every instance": instances, "one instance": 1} {
		t.Run(name, func(t *testing.T) {
			s := testutil.Redis(t)
			relay, made := servers.NewRelay(t, s.Addr), 0
			client := func() redis.UniversalClient {
				if made++; made <= cutOff {
					return clientsOf(relay.Addr)()
				}
				return clientsOf(s.Addr)()
			}
			f := survive(t, client, conditions{lossy: cutOff < instances}, func() {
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

func TestCluster(t *testing.T) {
	t.Run("slots moved", func(t *testing.T) {
		c := servers.NewCluster(t)
		survive(t, c.Client, conditions{}, func() {
			for _, key := range []string{"{cache}", "{bans}", "ginshield:epoch", "ginshield:k:items:id:1"} {
				cachetest.Check(t, c.MoveSlot(key))
				time.Sleep(phase / 4)
			}
		})
	})
	t.Run("one master frozen", func(t *testing.T) {
		c := servers.NewCluster(t)
		survive(t, c.Client, conditions{}, func() { c.Masters[2].Freeze(); time.Sleep(2 * blocked); c.Masters[2].Thaw() })
	})
}

func TestSentinelFailover(t *testing.T) {
	master, client := servers.Sentinel(t)
	survive(t, client, conditions{lossy: true}, func() { master.Kill(); time.Sleep(phase) })
}

func TestStartWhileRedisIsDown(t *testing.T) {
	s := testutil.Redis(t)
	s.Kill()
	f := newFleet(t, clientsOf(s.Addr), true)
	f.history.Run(f.caches, 1, func() bool { return f.history.Ops.Load() < 300 })
	s.Restart()
	var load sync.WaitGroup
	load.Go(func() { f.history.Run(f.caches, 1, f.more) })
	f.awaitRecovery()
	f.ban("203.0.113.1")
	f.stop.Store(true)
	load.Wait()
	f.history.Verify(t)
	for i, guard := range f.guards {
		cachetest.Check(t, errors.Join(guard.Close(), f.caches[i].Cache.Close(), f.clients[i].Close()))
	}
}

func TestMemcachedBesideRedis(t *testing.T) {
	mc, rdb, connect := testutil.Memcached(t), testutil.Client(t, testutil.Redis(t).Addr), testutil.SQLite(t)
	cachetest.Seed(t, testutil.Connect(t, connect(), gorm.Config{}), 8)
	f := &fleet{t: t}
	for range instances {
		f.caches = append(f.caches, cachetest.NewInstance(t, testutil.Connect(t, connect(), gorm.Config{}), rdb, cacheaside.Options{Budget: budget, Memcached: memcache.New(mc.Addr)}))
	}
	for _, fault := range []func(){func() {}, mc.Freeze, mc.Thaw, mc.Kill, mc.Restart} {
		fault()
		until := time.Now().Add(phase)
		f.history.Run(f.caches, 2, func() bool { return f.more() && time.Now().Before(until) })
	}
	f.history.Verify(t)
	if entries := testutil.Keys(t, rdb, "*:e:*"); len(entries) > 0 || f.caches[0].ByID.Stats().Hits == 0 || f.caches[0].Cache.Stats().Degraded {
		t.Errorf("%d entries in Redis; %+v", len(entries), f.caches[0].Cache.Stats())
	}
}
