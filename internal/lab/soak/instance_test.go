package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/ratelimit"
)

const (
	// lag is the manual's second, and half as much again for two cores that are fully loaded.
	lag                  = 1500 * time.Millisecond
	burst, ratePerSecond = 50, 20
	workers              = 3
)

// instance is what a process is told.
type instance struct {
	Number                int
	Shared, DSN, Sentinel string
	Relays                map[string]string // by the server's address
}

// TestInstanceProcess is an instance's main function.
func TestInstanceProcess(t *testing.T) {
	config, isChild := os.LookupEnv("INSTANCE")
	if !isChild {
		return
	}
	var in instance
	cachetest.Check(t, json.Unmarshal([]byte(config), &in))
	running, stop := context.WithCancel(context.Background())
	go func() { defer stop(); _, _ = io.Copy(io.Discard, os.Stdin) }() // any end of it will do

	s, rdb := mapShared(t, in.Shared), in.client(t)
	log := slog.New(slog.NewTextHandler(os.Stderr, nil)).With("instance", in.Number)
	limiter := cachetest.Must(ratelimit.New(rdb, ratelimit.Options{Logger: log}))
	defer limiter.Close()
	db := testutil.Connect(t, sqlite.Open(in.DSN), gorm.Config{})
	cache := cachetest.NewInstance(t, db, rdb, cacheaside.Options{Budget: 100 * time.Millisecond, LockTTL: time.Second, Logger: log})

	history := &cachetest.History{Ledger: &s.Ledger, FewWrites: true, Lag: func(*gorm.DB) time.Duration {
		if time.Now().UnixNano() < s.LossUntil.Load() || cache.Cache.Stats().Degraded {
			return lag
		}
		return 0
	}}
	var load sync.WaitGroup
	defer load.Wait()
	load.Go(func() {
		history.Run([]*cachetest.Instance{cache}, workers, func() bool { return running.Err() == nil })
	})
	load.Go(func() { s.sendRequests(running, limiter, log) })
	for reported := int64(0); running.Err() == nil; time.Sleep(20 * time.Millisecond) {
		stats := cache.Cache.Stats()
		s.Healthy[in.Number].Store(!stats.Degraded && !limiter.Stats().Degraded)
		s.Cached.Add(cachetest.Answered(stats) - reported)
		reported = cachetest.Answered(stats)
		for _, what := range history.TakeFirsts() {
			log.Error("WRONG: " + what)
		}
	}
}

func (in instance) client(t *testing.T) redis.UniversalClient {
	logging.Disable()
	opts := servers.FailoverOptions(in.Sentinel)
	opts.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, cmp.Or(in.Relays[addr], addr))
	}
	rdb := redis.NewFailoverClient(opts)
	t.Cleanup(func() { rdb.Close() })
	return rdb
}

// sendRequests asks for more than the limit. What Redis admits counts for the fleet, and the rest for this process.
func (s *shared) sendRequests(running context.Context, limiter *ratelimit.Limiter, log *slog.Logger) {
	limit, alone := ratelimit.Limit{Rate: ratePerSecond, Period: time.Second, Burst: burst}, map[int64]int64{}
	for ; running.Err() == nil; time.Sleep(5 * time.Millisecond) {
		key := s.key.Load()
		d := cachetest.Must(limiter.Allow(context.Background(), strconv.FormatInt(key, 10), limit))
		if s.Requests.Add(1); !d.Allowed {
			continue
		}
		s.Admitted.Add(1)
		b, over := s.bucketOf(key), false
		if d.Degraded {
			alone[key]++
			over = alone[key] > b.allowance()
		} else {
			over = b.admitted.Add(1) > b.allowance()+burst*b.losses.Load()
		}
		if over {
			s.OverLimit.Add(1)
			log.Error("WRONG: over the limit", "degraded", d.Degraded)
		}
	}
}
