// Package soak runs instances as processes of their own, while faults are drawn at random.
//
// The processes share a piece of memory. In it they note each write that has returned and each
// admitted request, so every read is checked against G4 and G5, and every admission against G1,
// as it happens. A write binds the reads at once. It gets a lag only where the manual allows
// one: if its own instance is without Redis, or if Redis has just lost data or failed over.
package soak

import (
	"flag"
	"math/rand/v2"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var (
	wantedOps = flag.Int64("soak-ops", 20_000, "reads and writes, at least")
	seed      = flag.Uint64("soak-seed", 1, "for the faults, their order and their lengths")
)

func TestSoak(t *testing.T) {
	f := newFleet(t, rand.New(rand.NewPCG(*seed, 0)))
	began, drawn := time.Now(), map[string]int{}
	ofRedis, ofInstance := deck{cards: redisFaults}, deck{cards: instanceFaults}
	for round := 0; f.isRight() && (round < len(redisFaults) || f.shared.Ops.Load() < *wantedOps); round++ {
		faults := []fault{ofRedis.draw(f.random), ofInstance.draw(f.random)}
		f.shared.newBucket()
		f.wait(time.Second, 6*time.Second)
		f.overlap(faults)
		for _, fault := range faults {
			drawn[fault.name]++
		}
	}
	t.Logf("seed %d, %v, with %v", *seed, time.Since(began).Round(time.Second), drawn)
	f.awaitRecovery()
	f.stop()
	f.verify()
}

// deck deals every fault once, in a random order, and then again.
type deck struct {
	cards []fault
	order []int
}

func (d *deck) draw(random *rand.Rand) fault {
	if len(d.order) == 0 {
		d.order = random.Perm(len(d.cards))
	}
	card := d.cards[d.order[0]]
	d.order = d.order[1:]
	return card
}

// overlap begins faults in a random order, and ends them in another.
func (f *fleet) overlap(faults []fault) {
	ends := make([]func(), len(faults))
	for _, i := range f.random.Perm(len(faults)) {
		f.log.Warn("begin " + faults[i].name)
		ends[i] = faults[i].begin(f)
		f.wait(0, time.Second)
	}
	if f.random.IntN(10) == 0 {
		f.wait(8*time.Second, 10*time.Second) // so that a silent instance is found gone
	}
	for _, i := range f.random.Perm(len(faults)) {
		f.log.Warn("end " + faults[i].name)
		ends[i]()
		f.wait(0, time.Second)
	}
}

func (f *fleet) wait(least, most time.Duration) {
	time.Sleep(least + time.Duration(f.random.Int64N(int64(most-least))))
}

func (f *fleet) isRight() bool { return f.shared.Wrong()+f.shared.OverLimit.Load() == 0 }

func (f *fleet) verify() {
	t, s := f.t, f.shared
	history := cachetest.History{Ledger: &s.Ledger}
	history.Verify(t)
	t.Logf("%d reads were answered without the database; %d of %d writes were allowed a lag",
		s.Cached.Load(), s.Lagged.Load(), s.Writes.Load())
	t.Logf("%d requests: %d admitted, %d of them over the limit; %d changes of an override",
		s.Requests.Load(), s.Admitted.Load(), s.OverLimit.Load(), s.Overrides.Load())
	if s.OverLimit.Load() > 0 {
		t.Error("G1 was broken")
	}
	fewCachedReads := s.Cached.Load() < s.Ops.Load()/50
	fewBindingWrites := s.Writes.Load()-s.Lagged.Load() < 50
	fewAdmissions := s.Admitted.Load() < burst
	fewRefusals := s.Admitted.Load() > s.Requests.Load()*9/10
	if fewCachedReads || fewBindingWrites || fewAdmissions || fewRefusals {
		t.Error("too few cached reads, binding writes, admissions or refusals for the run to prove anything")
	}
	if s.Overrides.Load() < 10 {
		t.Error("too few changes of limits for the run to prove anything")
	}

	time.Sleep(lag)
	db := testutil.Connect(t, f.connect(), gorm.Config{})
	latecomer := cachetest.NewInstance(t, db, f.redis.Master.Admin, cacheaside.Options{})
	whatIsLeft := cachetest.Fleet{Truth: f.truth, Instances: []*cachetest.Instance{latecomer}}
	cachetest.Check(t, whatIsLeft.Compare(cachetest.Keys{}))
}
