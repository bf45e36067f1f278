package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"os"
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
	"github.com/ginshield/ginshield/middleware"
)

const (
	// lag is the manual's second, and half as much again for two cores that are fully loaded.
	lag     = 1500 * time.Millisecond
	workers = 3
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
	guard := cachetest.Must(middleware.New(rdb, middleware.Options{Logger: log}))
	defer guard.Close()
	db := testutil.Connect(t, sqlite.Open(in.DSN), gorm.Config{})
	cache := cachetest.NewInstance(t, db, rdb, cacheaside.Options{
		Budget: 100 * time.Millisecond, LockTTL: time.Second, Logger: log,
	})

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
	load.Go(func() { s.sendRequests(running, guard, log) })
	for reported := int64(0); running.Err() == nil; time.Sleep(20 * time.Millisecond) {
		stats := cache.Cache.Stats()
		s.Healthy[in.Number].Store(!stats.Degraded && !guard.Stats().Limiter.Degraded)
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
