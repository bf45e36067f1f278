package cache

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

// On the simulated clock a follower polls every 10 ms. So within a lease, only a check brings an instance any news.

var keys = depend.Need{Role: depend.AnnounceKeys, Table: "items", Column: "id", Integer: true}

type instance struct {
	*Coordinator
	t      *testing.T
	link   *testutil.Link
	filter *bloom.Filter
}

// start returns an instance whose filter is built. The filter's scan finds only key 1.
func start(t *testing.T, link *testutil.Link) instance {
	cfg := redisconn.Config{Prefix: "p", Budget: time.Minute, Logger: testutil.Quiet}
	c, err := New(Config{Config: cfg, Redis: link.Client, Journal: journal.Open(nil, "", testutil.Quiet)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	c.Arrive("shop")
	c.Declare([]depend.Need{keys})
	f := c.Filter(keys, bloom.Config{
		Key: "p:filter", Keys: 100, Rate: 1e-6, Every: time.Hour, Logger: testutil.Quiet,
		Ready: func() bool { return true },
		Scan: func(_ context.Context, page func([]string)) error {
			page([]string{colkey.FilterKey("1")})
			return nil
		},
	})
	testutil.Eventually(t, "the filter is built", func() bool { return f.Stats().Built })
	return instance{c, t, link, f}
}

func (in instance) insertOf(key string) *invalidate.ChangeSet {
	set := in.Invalidator.NewChangeSet()
	table := set.Catalog().Table("items")
	set.Wrote("items")
	set.Added(invalidate.Write{Table: table}, table.Columns[0], key)
	return set
}

func (in instance) prepare(key string) *invalidate.Intent {
	intent := in.Invalidator.NewIntent()
	intent.Prepare(in.insertOf(key), invalidate.Tracked)
	return intent
}

func (in instance) insert(key string) {
	if err := in.prepare(key).Finish(); err != nil {
		in.t.Fatal(err)
	}
}

// filterLacks reports whether the instance's filter turns a key away.
func (in instance) filterLacks(key string) bool { return in.filter.Absent(colkey.FilterKey(key)) }

// load returns the dependencies of a row's entry that is loaded now.
func (in instance) load(key string, needs ...depend.Need) *depend.Set {
	set := &depend.Set{Start: in.Feed.Sync(time.Now()).Start(nil)}
	row := depend.Where("items", "id", key)
	set.Dependencies = append(set.Dependencies, depend.On("items", depend.ReadingAll(), row))
	for _, need := range needs {
		set.Needs = append(set.Needs, depend.MetNeed{Need: need, Stamp: 1})
	}
	return set
}

func (in instance) judge(set *depend.Set) depend.Verdict {
	view := in.Feed.Sync(time.Now())
	if view == nil {
		return depend.Unknown
	}
	return view.Judge(set, nil, depend.AnyChange).Verdict
}

func inPair(t *testing.T, test func(t *testing.T, writer, reader instance, connect func() *testutil.Link)) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		writer, reader := start(t, connect()), start(t, connect())
		time.Sleep(1234 * time.Millisecond)
		test(t, writer, reader, connect)
	})
}

func TestWriteThatHasReturnedIsSeenWhereverItFallsInALease(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
		for n := range 50 {
			key := fmt.Sprint(n)
			ownEntry, entry := writer.load(key), reader.load(key)
			time.Sleep(time.Duration(n) * feed.Lease / 40)
			writer.insert(key)
			if writer.judge(ownEntry) == depend.Current || reader.judge(entry) == depend.Current {
				t.Fatalf("write %d was not seen", n)
			}
		}
	})
}

func TestReaderThatIsPausedPastItsLeaseAsksAgain(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
		entry := reader.load("7")
		thaw := reader.link.Freeze()
		began := time.Now()
		writer.insert("7")
		if time.Since(began) > feed.Lease {
			t.Errorf("the writer waited %v for it", time.Since(began))
		}
		time.AfterFunc(50*time.Millisecond, thaw)
		if reader.judge(entry) == depend.Current {
			t.Error("it has served the old row")
		}
	})
}

func TestLeaseRunsFromWhenItsCheckWasSent(t *testing.T) {
	inPair(t, func(t *testing.T, _, reader instance, _ func() *testutil.Link) {
		reader.link.Delay(feed.Lease)
		reader.load("7")
		began := time.Now()
		reader.load("7")
		if time.Since(began) == 0 {
			t.Error("an answer that was a lease old has served another read")
		}
	})
}

func TestLaterInstanceGetsTheFilterAndTheOpenIntents(t *testing.T) {
	inPair(t, func(t *testing.T, writer, _ instance, connect func() *testutil.Link) {
		writer.insert("2")
		open := writer.prepare("4")
		writer.link.Client.XTrimMaxLen(t.Context(), "p:{cache}:feed", 5)
		late := start(t, connect())
		if late.filterLacks("1") || late.filterLacks("2") || !late.filterLacks("3") || late.filter.Stats().Scans > 0 {
			t.Errorf("%+v", late.filter.Stats())
		}
		entry := late.load("4")
		if late.judge(entry) == depend.Current {
			t.Error("it does not know of the intent")
		}
		if err := open.Finish(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second)
		if late.judge(entry) != depend.Changed || late.judge(late.load("4")) != depend.Current {
			t.Error("it has not heard the intent end")
		}
	})
}

func TestInstanceKnowsWhenItsFeedIsBehind(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
		entry := reader.load("2")
		thaw := reader.link.Freeze()
		time.Sleep(feed.NearLag)
		writer.insert("2")
		if reader.Feed.Lagging(time.Now()) != nil {
			t.Error("it believes its log")
		}

		thaw()
		time.Sleep(feed.NearLag / 2)
		if reader.Feed.Lagging(time.Now()) == nil || reader.filterLacks("2") || reader.judge(entry) != depend.Changed {
			t.Error("it has not caught up")
		}
	})
}

func TestIntentThatNobodyEndsIsEndedWithItsRowsAndKeys(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
		before, neighbour := reader.load("7"), reader.load("8")
		if _, err := writer.Feed.Begin(invalidate.ForRequest, "dead/1", writer.insertOf("7").Report()); err != nil {
			t.Fatal(err)
		}
		time.Sleep(fleet.Timeout / 2)
		during := reader.load("7")
		if reader.judge(before) != depend.Unknown {
			t.Error("its rows are served while it is open")
		}

		time.Sleep(fleet.Timeout)
		got := fmt.Sprint(
			reader.judge(before), reader.judge(during), reader.judge(neighbour), reader.judge(reader.load("7")),
		)
		want := fmt.Sprint(depend.Changed, depend.Changed, depend.Current, depend.Current)
		if got != want || reader.filterLacks("7") {
			t.Errorf("the verdicts are %s; the filter lacks the key: %v", got, reader.filterLacks("7"))
		}
		state := fmt.Sprint(reader.link.Client.HKeys(t.Context(), "p:{cache}:state").Val())
		if strings.Contains(state, "intent:") {
			t.Errorf("left: %s", state)
		}
	})
}

func TestSlowCommitKeepsItsIntent(t *testing.T) {
	inPair(t, func(t *testing.T, writer, reader instance, _ func() *testutil.Link) {
		open := writer.prepare("7")
		time.Sleep(3 * fleet.Timeout)
		entry := reader.load("7")
		during := reader.judge(entry)
		err := open.Finish()
		if during != depend.Unknown || err != nil || reader.judge(entry) != depend.Changed {
			t.Error("the old row could be cached")
		}
	})
}
