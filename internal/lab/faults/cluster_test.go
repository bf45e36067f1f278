package faults

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

func TestClusterSlotsMoved(t *testing.T) {
	t.Parallel()
	c := servers.NewCluster(t, 3)
	f := survive(t, c.Client, conditions{}, func(*fleet) {
		// Halfway, the keys of one script are on two masters, and Redis runs it on neither.
		keys := []string{"ginshield:{cache}:head", "ginshield:{bans}:head", "ginshield:epoch", anyEntry(t, c)}
		for _, key := range keys {
			cachetest.Check(t, c.MoveSlot(key, func() { time.Sleep(3 * budget) }))
			time.Sleep(phase / 4)
		}
	})
	f.expectNoLogOf(logRefused)
}

// anyEntry returns the key of one of the cache's entries.
func anyEntry(t *testing.T, c *servers.Cluster) string {
	var keys []string
	testutil.Eventually(t, "an entry is stored", func() bool {
		for _, master := range c.Masters {
			keys = append(keys, testutil.Keys(t, master.Admin, "ginshield:e:*}")...)
		}
		return len(keys) > 0
	})
	return keys[0]
}

func TestBanIsNotLateAfterItsSlotHasMoved(t *testing.T) {
	c := servers.NewCluster(t, 3)
	f := newFleet(t, c.Client, false)
	f.ban("203.0.113.1") // from here on the followers wait, for 3 seconds
	time.Sleep(phase)
	cachetest.Check(t, c.MoveSlot("ginshield:{bans}:head", func() {}))
	time.Sleep(phase)
	began := time.Now()
	f.ban("203.0.113.2")
	if time.Since(began) > time.Second {
		t.Errorf("it took %v", time.Since(began))
	}
}

func TestClusterWithAFrozenMaster(t *testing.T) {
	t.Parallel()
	c := servers.NewCluster(t, 3)
	survive(t, c.Client, conditions{}, func(*fleet) {
		c.Masters[2].Freeze()
		time.Sleep(2 * blocked)
		c.Masters[2].Thaw()
	})
}

func TestClusterFailover(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*testutil.Server){
		"killed": (*testutil.Server).Kill,
		"frozen": (*testutil.Server).Freeze,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := servers.NewCluster(t, 3).AddReplicas()
			survive(t, c.Client, conditions{lossy: true}, func(f *fleet) {
				master := c.MasterOf("{cache}")
				harm(c.Masters[master].Server)
				c.AwaitFailover(master)
				failedOver := time.Now()
				for _, a := range f.apps {
					testutil.Eventually(t, "it is back on Redis", func() bool { return a.degraded() == 0 })
				}
				t.Logf("back on Redis %v after the failover", time.Since(failedOver).Round(time.Millisecond))
			})
		})
	}
}

func TestLimiterFallsBackOnlyForTheKeysOfASickMaster(t *testing.T) {
	t.Parallel()
	const keys = 300
	c, limit := servers.NewCluster(t, 3), ratelimit.PerSecond(1000)
	client := c.Client()
	defer client.Close()
	limiter := cachetest.Must(ratelimit.New(client, ratelimit.Options{Budget: 5 * budget, Logger: testutil.Quiet}))
	defer limiter.Close()
	fallbacks := func() (count int) {
		for key := range keys {
			if cachetest.Must(limiter.Allow(t.Context(), fmt.Sprint(key), limit)).Degraded {
				count++
			}
		}
		return count
	}
	before := fallbacks()
	c.Masters[1].Freeze()
	if during := fallbacks(); before > 0 || during < keys/4 || during > keys/2 || !limiter.Stats().Degraded {
		t.Errorf("of %d keys, %d fell back before and %d meanwhile; %+v", keys, before, during, limiter.Stats())
	}
	c.Masters[1].Thaw()
	testutil.Eventually(t, "no key falls back", func() bool { return fallbacks() == 0 && !limiter.Stats().Degraded })
}

type (
	// embedding is how a program adds methods to its client.
	embedding struct{ *redis.ClusterClient }
	// hiding is how a program passes its client to a library that should see only the interface.
	hiding struct{ redis.UniversalClient }
)

func TestClusterClientInAnotherTypeWorks(t *testing.T) {
	t.Parallel()
	c := servers.NewCluster(t, 3)
	client := func() redis.UniversalClient {
		return embedding{redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs()})}
	}
	survive(t, client, conditions{}, func(*fleet) {}).expectNoLogOf(logRefused, logEmptied)
}

func TestClusterBehindAnotherClientIsRefusedOrWorks(t *testing.T) {
	t.Parallel()
	one, three := servers.NewCluster(t, 1), servers.NewCluster(t, 3)
	for name, c := range map[string]struct {
		client     redis.UniversalClient
		guardWorks bool // since it finds out that a script must keep to one slot
	}{
		"a Client, and one master":    {clientsOf(one.Masters[0].Addr)(), true},
		"a Client, and three masters": {clientsOf(three.Masters[0].Addr)(), false},
		"a hidden ClusterClient":      {hiding{three.Client()}, true},
	} {
		t.Run(name, func(t *testing.T) {
			defer c.client.Close()
			isAdvice := func(err error) bool {
				return err != nil && strings.Contains(err.Error(), "pass a *redis.ClusterClient")
			}
			db := testutil.Connect(t, newDatabase(t, false)(), gorm.Config{})
			if _, err := cacheaside.Open(db, c.client, cacheaside.Options{}); !isAdvice(err) {
				t.Errorf("the cache: %v", err)
			}
			guard, err := middleware.New(c.client, middleware.Options{Logger: testutil.Quiet, Budget: testutil.Patient})
			if !c.guardWorks {
				if !isAdvice(err) {
					t.Errorf("the guard: %v", err)
				}
				return
			}
			cachetest.Check(t, err)
			a := &app{guard: guard, router: routes(guard)}
			defer guard.Close()
			a.ban(t, "203.0.113.1")
			admitted := logins("198.51.100.1", a)
			if s := guard.Stats(); admitted != loginLimit || s.Limiter.ServerErrors+s.Blacklist.ServerErrors > 0 {
				t.Errorf("%d admitted; %+v", admitted, s)
			}
		})
	}
}

func TestOverrideOnAClusterKeepsUsage(t *testing.T) {
	t.Parallel()
	f := newFleet(t, servers.NewCluster(t, 3).Client, false)
	for raised := 1; raised <= 3; raised++ {
		if admitted := logins("198.51.100.1", f.apps...); admitted != loginLimit {
			t.Errorf("%d admitted under a limit of %d", admitted, raised*loginLimit)
		}
		limits := []ratelimit.Limit{ratelimit.PerHour((raised + 1) * loginLimit)}
		override := middleware.Override{Rule: "login", Everyone: true, Limits: limits}
		cachetest.Check(t, f.apps[0].guard.SetOverride(t.Context(), override))
		time.Sleep(time.Second)
	}
	f.expectNoLogOf(logRefused)
}

func TestCrowdOnAClusterIsLimitedExactlyWhileLimitsDiffer(t *testing.T) {
	t.Parallel()
	one, three := servers.NewCluster(t, 1), servers.NewCluster(t, 3)
	for name, client := range map[string]func() redis.UniversalClient{
		"cluster-client": three.Client,
		"hidden":         func() redis.UniversalClient { return hiding{three.Client()} },
		"plain-client":   clientsOf(one.Masters[0].Addr),
	} {
		var apps []*app
		for _, plan := range []int{20, 30} {
			rdb := client()
			defer rdb.Close()
			opts := middleware.Options{
				Prefix: name,
				Logger: testutil.Quiet,
				Budget: testutil.Patient,
				User:   (*gin.Context).ClientIP,
			}
			a := &app{guard: cachetest.Must(middleware.New(rdb, opts)), router: gin.New()}
			defer a.guard.Close()
			limits := func(*gin.Context) []ratelimit.Limit { return []ratelimit.Limit{ratelimit.PerDay(plan)} }
			byPlan := middleware.Rule{Name: "plan", By: middleware.ByUser, LimitsFor: limits}
			a.router.GET("/plan", a.guard.Limit(byPlan))
			a.router.GET("/two", a.guard.PerIP("two", ratelimit.PerHour(100), ratelimit.PerDay(30)))
			a.router.GET("/overridden", a.guard.PerIP("overridden", ratelimit.PerHour(100), ratelimit.PerDay(20)))
			apps = append(apps, a)
		}
		raised := middleware.Override{
			Rule:     "overridden",
			Everyone: true,
			Limits:   []ratelimit.Limit{ratelimit.PerDay(30)},
		}
		cachetest.Check(t, apps[1].guard.SetOverride(t.Context(), raised))

		for _, path := range []string{"/overridden", "/plan", "/two"} {
			var admitted [5]atomic.Int64
			var callers sync.WaitGroup
			for i := range 80 * len(admitted) {
				callers.Go(func() {
					client := i % len(admitted)
					if apps[i%2].status(path, fmt.Sprint("198.51.100.", client)) == http.StatusOK {
						admitted[client].Add(1)
					}
				})
			}
			callers.Wait()
			for i := range admitted {
				if stats := apps[0].guard.Stats().Limiter; admitted[i].Load() != 30 || stats.Fallbacks > 0 {
					t.Errorf("%s, %s: %d admitted; %+v", name, path, admitted[i].Load(), stats)
				}
			}
		}
	}
}
