package cache

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/testutil"
)

var bySKU = depend.Need{Role: depend.GiveKeys, Table: "items", Column: "sku"}

func (in instance) meets(need depend.Need) bool { return in.Needs.Met([]depend.Need{need}) }

func (in instance) publishes(need depend.Need) bool {
	return in.Needs.Catalog().Table(need.Table).HasColumn(need.Column)
}

func TestNeedIsMetOnlyWhenEveryWriterKnowsIt(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
		thaw := writer.link.Freeze()
		reader.Declare([]depend.Need{bySKU})
		if reader.meets(bySKU) {
			t.Error("met before the writer has heard")
		}
		thaw()
		time.Sleep(200 * time.Millisecond)
		if !reader.meets(bySKU) || !writer.publishes(bySKU) {
			t.Error("not met afterwards")
		}
	})
}

func TestNewInstanceDoesNotWaitForASilentOneToHearOfAnOldNeed(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, connect func() *testutil.Link) {
		reader.Declare([]depend.Need{bySKU})
		defer writer.link.Freeze()()
		late := start(t, connect())
		if !late.meets(bySKU) || !late.publishes(bySKU) {
			t.Error("it has not got the catalog")
		}
	})
}

func TestNeedsOutliveTheStateAndReachWhoeverJoinsAfterThat(t *testing.T) {
	inPair(t, func(t *testing.T, _, reader instance, connect func() *testutil.Link) {
		reader.Declare([]depend.Need{bySKU})
		// The scan's lock is deleted too, since Redis's clock is not the simulated one and would not end it in time.
		reader.link.Client.Del(t.Context(), "p:{cache}:state", "p:filter:scanning")
		time.Sleep(2 * fleet.HeartbeatEvery)
		late := start(t, connect())
		if !reader.meets(bySKU) || !late.publishes(bySKU) {
			t.Errorf("met: %v; the new instance publishes it: %v", reader.meets(bySKU), late.publishes(bySKU))
		}
	})
}

func TestRetirementEndsOnlyWhatReliesOnTheNeed(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, connect func() *testutil.Link) {
		job := start(t, connect())
		job.Declare([]depend.Need{bySKU})
		retired, kept := job.load("7", bySKU), job.load("7", keys)
		job.Close()
		if err := writer.Feed.Retire([]depend.Need{bySKU}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(3 * fleet.HeartbeatEvery)
		if reader.publishes(bySKU) || start(t, connect()).publishes(bySKU) || !reader.filter.Stats().Built {
			t.Error("the need is still in the catalog, or a filter has gone with it")
		}
		reader.Declare([]depend.Need{bySKU})
		if reader.judge(retired) != depend.Changed || reader.judge(kept) != depend.Current {
			t.Error(reader.judge(retired), reader.judge(kept))
		}

		scans := func() int64 { return writer.filter.Stats().Scans + reader.filter.Stats().Scans }
		before := scans()
		if err := writer.Feed.Retire([]depend.Need{keys}); err != nil {
			t.Fatal(err)
		}
		time.Sleep(100 * time.Millisecond)
		if reader.filter.Stats().Built && scans() == before {
			t.Error("a filter has outlived its need")
		}
	})
}

func TestMemberThatReturnsKeepsANeedThroughItsOldRetirement(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, connect func() *testutil.Link) {
		job := start(t, connect())
		job.Declare([]depend.Need{bySKU})
		job.Close()
		thaw := writer.link.Freeze()
		time.Sleep(fleet.Timeout + 3*time.Second)
		id := writer.heartbeat.Member.ID // Redis's clock is not the simulated one, and so would not find it gone
		reader.link.Client.HDel(t.Context(), "p:{cache}:roll", "m:"+id, "a:"+id)
		reader.link.Client.HDel(t.Context(), "p:{cache}:state", "mark:"+id)

		lengthenFeed := func() {
			for range 2500 {
				_ = reader.Feed.Send(feed.WantSnapshot{Filter: "other"})
			}
		}
		lengthenFeed()
		if err := reader.Feed.Retire([]depend.Need{bySKU}); err != nil {
			t.Fatal(err)
		}
		lengthenFeed()
		reader.Declare([]depend.Need{bySKU})
		if !reader.meets(bySKU) {
			t.Fatal("the need is not met without the writer")
		}

		writer.link.Delay(2 * time.Millisecond)
		thaw()
		for range 400 {
			time.Sleep(250 * time.Microsecond)
			if writer.Invalidator.CatalogIsCurrent() && !writer.publishes(bySKU) {
				t.Fatal("the writer would not publish what the reader relies on")
			}
		}
		if !writer.Invalidator.CatalogIsCurrent() {
			t.Error("the writer has not returned")
		}
	})
}

func TestCatalogsSizeDoesNotAddToAHeartbeatOrToANewNeed(t *testing.T) {
	costs := func(tables int) (idle, growing int) {
		inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
			// traffic returns the bytes that Redis reads and writes during work, and in the seconds after it.
			traffic := func(work func()) int {
				reader.link.Client.ConfigResetStat(t.Context())
				work()
				time.Sleep(2 * fleet.HeartbeatEvery)
				stats := reader.link.Client.InfoMap(t.Context(), "stats").Val()["Stats"]
				in, _ := strconv.Atoi(stats["total_net_input_bytes"])
				out, _ := strconv.Atoi(stats["total_net_output_bytes"])
				return in + out
			}
			var needs []depend.Need
			for n := range tables {
				needs = append(needs, depend.Need{Role: depend.GiveValues, Table: fmt.Sprint("table", n), Column: "id"})
			}
			traffic(func() { reader.Declare(needs) })
			traffic(func() { writer.Declare(needs) })
			idle = traffic(func() {})
			growing = traffic(func() { reader.Declare([]depend.Need{bySKU}) })
			if len(writer.Needs.Catalog().Tables) != tables+1 || !reader.meets(bySKU) {
				t.Error("the catalog has not spread")
			}
		})
		return idle, growing
	}
	smallIdle, smallGrowing := costs(5)
	largeIdle, largeGrowing := costs(500)
	if smallIdle == 0 || largeIdle > smallIdle*11/10 || largeGrowing > smallGrowing*5/4 {
		t.Errorf("%d and %d bytes with 5 tables, and %d and %d with 500",
			smallIdle, smallGrowing, largeIdle, largeGrowing)
	}
}
