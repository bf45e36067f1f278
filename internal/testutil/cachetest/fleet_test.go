package cachetest

import (
	"math/rand/v2"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil"
)

// The checkers prove something only if they notice a write that the cache has missed.
func TestCheckersNoticeWritesThatBypassTheCache(t *testing.T) {
	f := NewFleet(t, testutil.SQLite, hotRows, gorm.Config{})
	Check(t, f.Compare(Universe))
	bypassing := *f.Instances[0]
	bypassing.DB = f.Truth

	h := NewHistory()
	for random := rand.New(rand.NewPCG(1, 1)); h.Ops.Load() < 1000; {
		h.Step(&bypassing, random)
	}
	if h.Stale.Load() == 0 || h.Hidden.Load() == 0 {
		t.Errorf("the history found %d stale and %d hidden rows", h.Stale.Load(), h.Hidden.Load())
	}
	if f.Compare(Universe) == nil {
		t.Error("Compare found no difference")
	}
}
