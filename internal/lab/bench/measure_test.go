// Package bench runs ginshield beside its peers. Each benchmark takes its own
// measurements and prints them, so run it once: -benchtime 1x.
//
// Most benchmarks give two workers to compare, in measure_test.go. It runs them in alternating rounds, so that a
// change in the machine's load affects both alike.
package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const (
	rounds    = 21
	roundTime = time.Second / 4
)

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

// worker makes the operation that one goroutine repeats.
type worker func(random *rand.Rand) (op func())

func median[T float64 | time.Duration](samples []T) T {
	return slices.Sorted(slices.Values(samples))[len(samples)/2]
}

// redisInfo sums some of the figures in INFO.
func redisInfo(rdb *redis.Client, names ...string) (sum float64) {
	for line := range strings.Lines(must(rdb.Info(context.Background()).Result())) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); slices.Contains(names, name) {
			sum += must(strconv.ParseFloat(value, 64))
		}
	}
	return sum
}

func redisCPU(rdb *redis.Client) (seconds float64) {
	return redisInfo(rdb, "used_cpu_sys", "used_cpu_user")
}

// throughput repeats a worker's operation on some goroutines for about length. It returns the number of operations,
// and the time that they really took.
func throughput(goroutines int, length time.Duration, w worker) (ops, seconds float64) {
	var total atomic.Int64
	var stop atomic.Bool
	var workers sync.WaitGroup
	runtime.GC()
	began := time.Now()
	time.AfterFunc(length, func() { stop.Store(true) })
	for i := range goroutines {
		workers.Go(func() {
			op, n := w(rand.New(rand.NewPCG(uint64(i), uint64(began.UnixNano())))), int64(0)
			for ; !stop.Load() && (n%4096 != 0 || time.Since(began) < length); n++ {
				op()
			}
			total.Add(n)
		})
	}
	workers.Wait()
	return float64(total.Load()), time.Since(began).Seconds()
}

// compare runs ours and peer in turn. It prints the medians of the rounds, and the quartiles of their ratios.
func compare(name, peerName string, rdb *redis.Client, goroutines int, ours, peer worker) {
	var rates, cpu [2][]float64
	var ratios []float64
	for round := -1; round < rounds; round++ { // round -1 warms up
		for side, w := range []worker{ours, peer} {
			before := redisCPU(rdb)
			ops, seconds := throughput(goroutines, roundTime, w)
			if round >= 0 {
				rates[side] = append(rates[side], ops/seconds)
				cpu[side] = append(cpu[side], (redisCPU(rdb)-before)/ops*1e6)
			}
		}
		if round >= 0 {
			ratios = append(ratios, rates[0][round]/rates[1][round])
		}
	}
	slices.Sort(ratios)
	fmt.Printf("%-28s %9.0f/s  %-22s %8.0f/s  ratio %6.2f (%.2f to %.2f)  Redis CPU %5.2f and %5.2f µs each\n",
		name, median(rates[0]), peerName, median(rates[1]),
		median(ratios), ratios[rounds/4], ratios[rounds-1-rounds/4],
		median(cpu[0]), median(cpu[1]))
}

func heapMiB() float64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc) / (1 << 20)
}

// worstWhile repeats op every millisecond during work, and returns its longest time.
func worstWhile(work, op func()) (worst time.Duration) {
	done := make(chan struct{})
	go func() { defer close(done); work() }()
	for {
		began := time.Now()
		op()
		worst = max(worst, time.Since(began))
		select {
		case <-done:
			return worst.Round(10 * time.Microsecond)
		case <-time.After(time.Millisecond):
		}
	}
}
