package hotkeys

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestFindsTheTopOfZipfTraffic(t *testing.T) {
	const keys = 1_000_000
	for _, skew := range []float64{1.01, 1.1} {
		zipf, tracker, now := rand.NewZipf(rand.New(rand.NewPCG(1, 1)), skew, 1, keys-1), New[uint64](100), time.Now()
		counts := make([]int, keys)
		for range 1_000_000 {
			key := zipf.Uint64()
			counts[key]++
			tracker.Record(key, now)
		}
		head := slices.SortedFunc(slices.Values(counts[:10_000]), func(a, b int) int { return cmp.Compare(b, a) })
		found := 0
		for _, hot := range tracker.Top(now) {
			if counts[hot.Key] >= head[99] {
				found++
			}
		}
		t.Logf("skew %v: %d of the top 100", skew, found)
		if found < 95 {
			t.Fail()
		}
	}
}

func TestNewKeysDisplaceCooledOnes(t *testing.T) {
	tracker, now := New[string](1), time.Now()
	for range 1000 {
		tracker.Record("old", now)
	}
	for range 200 {
		tracker.Record("new", now.Add(4*halfLife))
	}
	if top := tracker.Top(now.Add(4 * halfLife)); len(top) != 1 || top[0] != (Key[string]{"new", 200}) {
		t.Error(top)
	}
}
