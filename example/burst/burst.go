// Package burst defines the five bounded bursts of traffic that the drill and the live page send to a shop in their
// own process. It is not part of the shop.
//
// All lists the bursts. Burst.Run sends one in waves of concurrent requests, through a function that the caller
// supplies, and counts what the clients saw.
package burst

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// Length is the time over which a burst's requests are spread.
	Length = 3 * time.Second
	// Cached is the number of products, from id 1, that the mass expiry reads.
	Cached = 1000

	// Deadline is how long a crowd's clients wait for an answer.
	Deadline = time.Second

	waves        = 30
	requestsEach = 100 // in one wave
	// Requests is the size of every burst.
	Requests = waves * requestsEach
)

// Burst is one traffic pattern.
type Burst struct {
	Name, Title string
	// Story says what the clients do, and Defence what ginshield does about it.
	Story, Defence string
	// Warm is how many products, from id 1, should be cached before the burst starts.
	Warm int
	// Crowd is true if the requests come evenly, whether or not the earlier ones have been answered. Otherwise the
	// requests of a wave come all at once, when the wave before has ended.
	Crowd bool
	// flood is true if one client sends all the requests. Otherwise each request comes from a random client.
	flood bool
	path  func() string
}

// All returns the bursts.
func All() []Burst {
	product := func(first, count int64) func() string {
		return func() string { return fmt.Sprint("/products/", first+rand.Int64N(count)) }
	}
	search := func() string { return fmt.Sprint("/products/search?q=", rand.IntN(10)) }
	return []Burst{
		{
			Name: "flood", Title: "request flood", flood: true, path: product(1, 20),
			Story:   "One address sends all the requests.",
			Defence: "The address is rate-limited, and then banned.",
		},
		{
			Name: "missing", Title: "ids that don't exist", path: product(1<<40, 1<<40),
			Story:   "Every request asks for a different product, and none exists.",
			Defence: "A Bloom filter of the real ids answers 404.",
		},
		{
			Name: "hot", Title: "hot key expires", Warm: 1, path: product(1, 1),
			Story:   "Everyone reads one product, whose cache entry expires meanwhile.",
			Defence: "One query renews the entry, and nobody waits for it.",
		},
		{
			Name: "mass", Title: "mass expiry", Warm: Cached, path: product(1, Cached),
			Story:   "Everyone reads among 1,000 products that were cached at the same moment.",
			Defence: "The entries expire at different times, and their reloads share queries.",
		},
		{
			Name: "crowd", Title: "crowd, not cached", Crowd: true, path: search,
			Story:   "Many clients run searches that no cache can help with.",
			Defence: "Load shedding admits what the database can serve, and refuses the rest.",
		},
	}
}

// WarmIDs returns the ids of the products that should be cached before the burst starts: 1 to Warm.
func (b Burst) WarmIDs() []int64 {
	ids := make([]int64, b.Warm)
	for i := range ids {
		ids[i] = int64(i + 1)
	}
	return ids
}

// Send makes one GET on behalf of a client, and returns its status.
type Send func(ctx context.Context, client netip.Addr, path string) (int, error)

// Result is what the clients saw.
type Result struct {
	Requests int           `json:"requests"`
	Refused  int           `json:"refused"` // 403, 429 or 503
	Failed   int           `json:"failed"`  // no answer, or another server error
	P99      time.Duration `json:"p99_ns"`
}

// Run sends the burst in waves, and calls progress after each wave with the share that is done. It stops early when
// ctx ends, or when five times Length has passed.
func (b Burst) Run(ctx context.Context, send Send, progress func(done float64)) (result Result) {
	ctx, cancel := context.WithTimeout(ctx, 5*Length)
	defer cancel()
	tick := time.NewTicker(Length / waves)
	defer tick.Stop()
	flooder := randomClient()
	var mu sync.Mutex // guards result and latencies
	var latencies []time.Duration
	var requests sync.WaitGroup
	for wave := 1; wave <= waves && ctx.Err() == nil; wave++ {
		for range requestsEach {
			requests.Go(func() {
				status, took, err := b.sendOne(ctx, send, flooder)
				mu.Lock()
				defer mu.Unlock()
				latencies = append(latencies, took)
				result.count(status, err)
			})
		}
		if !b.Crowd {
			requests.Wait()
		}
		progress(float64(wave) / waves)
		<-tick.C
	}
	requests.Wait()
	slices.Sort(latencies)
	if len(latencies) > 0 {
		result.P99 = latencies[len(latencies)*99/100]
	}
	return result
}

// sendOne sends one request, and times it. The address client is used only in a flood.
func (b Burst) sendOne(ctx context.Context, send Send, client netip.Addr) (status int, took time.Duration, err error) {
	if !b.flood {
		client = randomClient()
	}
	if b.Crowd {
		time.Sleep(rand.N(Length / waves))
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, Deadline)
		defer cancel()
	}
	began := time.Now()
	status, err = send(ctx, client, b.path())
	return status, time.Since(began), err
}

func (r *Result) count(status int, err error) {
	r.Requests++
	switch {
	case err != nil:
		r.Failed++
	case status == http.StatusForbidden, status == http.StatusTooManyRequests, status == http.StatusServiceUnavailable:
		r.Refused++
	case status >= http.StatusInternalServerError:
		r.Failed++
	}
}

// randomClient returns the address of a simulated client, from the range that RFC 2544 reserves for benchmarks.
// Nothing is ever sent to that address.
func randomClient() netip.Addr {
	return netip.AddrFrom4([4]byte{198, 18 + rand.N[byte](2), rand.N[byte](255), rand.N[byte](255)})
}
