package bench

import (
	"context"
	"flag"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

var filterKeys = flag.Int("filter-keys", 1_000_000, "generated keys in the filter benchmark")

// BenchmarkFilter has one instance build a filter from generated keys, and another load it.
func BenchmarkFilter(b *testing.B) {
	rdb, keys := testutil.Client(b, testutil.Redis(b).Addr), *filterKeys
	key := func(i int) string { return colkey.FilterKey(strconv.Itoa(i)) }
	scan := func(_ context.Context, page func([]string)) error {
		for from := 0; from < keys; from += 10_000 {
			var part []string
			for i := from; i < min(from+10_000, keys); i++ {
				part = append(part, key(i))
			}
			page(part)
		}
		return nil
	}
	for _, role := range []string{"first instance", "second instance"} {
		cfg := must(redisconn.Config{Logger: testutil.Quiet}.Resolve())
		noJournal := journal.Open(nil, "", testutil.Quiet)
		coordinator := must(cache.New(cache.Config{Config: cfg, Redis: rdb, Journal: noJournal}))
		defer coordinator.Close()
		need := depend.Need{Role: depend.AnnounceKeys, Table: "t", Column: "id"}
		coordinator.Arrive("")
		coordinator.Declare([]depend.Need{need})
		before, began := heapMiB(), time.Now()
		f := coordinator.Filter(need, bloom.Config{
			Key:    "filter",
			Keys:   keys,
			Rate:   0.001,
			Every:  time.Hour,
			Ready:  func() bool { return true },
			Scan:   scan,
			Logger: testutil.Quiet,
		})
		worst := worstWhile(func() {
			for !f.Stats().Built || rdb.Exists(b.Context(), "filter").Val() == 0 {
				time.Sleep(10 * time.Millisecond)
			}
		}, func() { must(rdb.Ping(b.Context()).Result()) })
		took, size := time.Since(began).Round(10*time.Millisecond), heapMiB()-before

		const probes = 2_000_000
		passed, hidden := 0, 0
		for i := range probes {
			if !f.Absent(key(keys + i)) {
				passed++
			}
			if f.Absent(key(int(int64(i) * int64(keys) / probes))) {
				hidden++
			}
		}
		fmt.Printf("%s: %d keys in %v with %d scans, %.1f MiB, "+
			"%.4f%% false positives, %d hidden; longest Redis ping %v\n",
			role, keys, took, f.Stats().Scans, size, 100*float64(passed)/probes, hidden, worst)
	}
}
