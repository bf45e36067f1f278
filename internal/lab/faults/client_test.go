package faults

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
)

// The tests here are of what a program does with the client that it shares with us.

// onCommand is a go-redis hook, which is called before each round trip.
type onCommand func(cmds ...redis.Cmder)

func (onCommand) DialHook(next redis.DialHook) redis.DialHook { return next }

func (before onCommand) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error { before(cmd); return next(ctx, cmd) }
}

func (before onCommand) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error { before(cmds...); return next(ctx, cmds) }
}

func hookedClientsOf(addr string, hook onCommand) func() redis.UniversalClient {
	return func() redis.UniversalClient {
		client := clientsOf(addr)()
		client.AddHook(hook)
		return client
	}
}

func TestHookSeesTheArguments(t *testing.T) {
	t.Parallel()
	var sawKey atomic.Bool
	var once sync.Once
	survive(t, hookedClientsOf(testutil.Redis(t).Addr, func(cmds ...redis.Cmder) {
		for _, cmd := range cmds {
			for _, arg := range cmd.Args() {
				if reflect.ValueOf(arg).Kind() == reflect.Pointer {
					once.Do(func() { t.Errorf("a pointer in %v", cmd.Args()) })
				}
				sawKey.CompareAndSwap(false, cmd.Name() == "evalsha" && arg == "ginshield:{cache}:state")
			}
		}
	}), conditions{}, func(*fleet) {})
	if !sawKey.Load() {
		t.Error("it saw no key of a script")
	}
}

func TestPoolThatTheProgramFillsIsNoSickRedis(t *testing.T) {
	const poolSize = 8
	for name, c := range map[string]struct {
		maxActive int
		pipelined bool
		cluster   bool
	}{
		"commands":                     {},
		"pipelines":                    {pipelined: true},
		"commands, and MaxActiveConns": {maxActive: poolSize},
		"pipelines, on a Cluster":      {pipelined: true, cluster: true},
	} {
		t.Run(name, func(t *testing.T) {
			opts := redis.UniversalOptions{PoolSize: poolSize, MaxActiveConns: c.maxActive}
			if c.cluster {
				cluster := servers.NewCluster(t, 3)
				opts.Addrs = cluster.Addrs()
				admin := cluster.Masters[cluster.MasterOf(jobs)].Admin
				cachetest.Check(t, admin.ConfigSet(t.Context(), "hz", "100").Err())
			} else {
				opts.Addrs = []string{testutil.Redis(t, "--hz", "100").Addr}
			}
			client := func() redis.UniversalClient { return redis.NewUniversalClient(&opts) }
			survive(t, client, conditions{}, func(f *fleet) {
				var workers sync.WaitGroup
				for range 8 * poolSize {
					workers.Go(func() { waitForJobs(f.apps[0].client, c.pipelined) })
				}
				workers.Wait()
			}).expectNoLogOf(logTripped, logEmptied)
		})
	}
}

// jobs is a list on the master that has the cache's feed.
const jobs = "{cache}jobs"

// waitForJobs holds a connection for 30 ms at a time.
func waitForJobs(client redis.UniversalClient, pipelined bool) {
	for ctx, until := context.Background(), time.Now().Add(2*phase); time.Now().Before(until); {
		if pipe := client.Pipeline(); pipelined {
			pipe.Do(ctx, "blpop", jobs, 0.03)
			_, _ = pipe.Exec(ctx) // there is no job
		} else {
			client.Do(ctx, "blpop", jobs, 0.03)
		}
	}
}

func TestTooSmallAPoolIsRefused(t *testing.T) {
	t.Parallel()
	client := redis.NewClient(&redis.Options{Addr: testutil.Redis(t).Addr, MaxActiveConns: 2})
	defer client.Close()
	_, err := middleware.New(client, middleware.Options{})
	if err == nil || !strings.Contains(err.Error(), "MaxActiveConns is 2") {
		t.Errorf("got %v", err)
	}
}

func TestMistypedMemcachedAddressIsNamed(t *testing.T) {
	t.Parallel()
	open := func(addr string) string {
		log, db := &testutil.Log{}, testutil.Connect(t, newDatabase(t, false)(), gorm.Config{})
		cache, err := cacheaside.Open(db, nil, cacheaside.Options{Memcached: memcache.New(addr), Logger: log.Logger()})
		if err == nil {
			cachetest.Check(t, cache.Close())
		}
		return fmt.Sprint(err, log)
	}
	if told := open("127.0.0.1;11211"); !strings.Contains(told, "option Memcached") {
		t.Errorf("no port: %s", told)
	}
	wrongPort := "127.0.0.1:" + testutil.FreePort(t)
	if told := open(wrongPort); !strings.Contains(told, wrongPort) {
		t.Errorf("another port: %s", told)
	}
}

func TestClientSideCachingIsRefused(t *testing.T) {
	t.Parallel()
	client := redis.NewClient(&redis.Options{
		Addr:                  testutil.Redis(t).Addr,
		ClientSideCacheConfig: &redis.ClientSideCacheConfig{},
	})
	defer client.Close()
	_, err := middleware.New(client, middleware.Options{})
	if err == nil || !strings.Contains(err.Error(), "client-side caching") {
		t.Errorf("got %v", err)
	}
}
