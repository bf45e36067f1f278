package cache

import (
	"context"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/journal"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

var item = cluster.Item{Table: "items", Near: true, Column: cluster.Column{Name: "id", Integer: true, Keyed: true, Filtered: true}}

// start returns an instance whose filter is built. A scan would find key 1.
func start(t *testing.T, link *testutil.Link) (*Coordinator, *bloom.Filter) {
	c, err := New(Config{Config: redisconn.Config{Prefix: "p", Budget: time.Minute, Logger: testutil.Quiet}, Redis: link.Client, Journal: journal.Open(nil, "", testutil.Quiet)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	c.Heartbeat.Arrive("shop")
	f := c.Filter("items:id", c.Heartbeat.Declare([]cluster.Item{item}), bloom.Config{
		Key: "p:filter", Keys: 100, Rate: 1e-6, Every: time.Hour, Logger: testutil.Quiet,
		Ready: func() bool { return true },
		Scan:  func(_ context.Context, page func([]string)) error { page([]string{"1"}); return nil },
	})
	testutil.Eventually(t, "the filter is built", func() bool { return f.Stats().Built })
	return c, f
}

func insert(t *testing.T, c *Coordinator, key string) {
	var set invalidate.ChangeSet
	set.Added(invalidate.Write{Table: c.Heartbeat.Catalog().Table("items")}, item.Column, key)
	if err := c.Invalidator.Invalidate(&set); err != nil {
		t.Fatal(err)
	}
}

func TestLaterInstanceGetsTheFilterFromTheSnapshotAndTheFeed(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		a, _ := start(t, connect())
		time.Sleep(time.Second)
		insert(t, a, "2")
		if _, f := start(t, connect()); f.Absent("1") || f.Absent("2") || !f.Absent("3") || f.Stats().Scans > 0 {
			t.Errorf("%+v", f.Stats())
		}
	})
}

func TestInstanceKnowsWhenItsFeedIsBehind(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link, writersLink := connect(), connect()
		writer, _ := start(t, writersLink)
		reader, filter := start(t, link)
		version := reader.Versions.Of("k:items:id:2")
		before, thaw := version.Load(), link.Freeze()

		time.Sleep(NearLag)
		insert(t, writer, "2")
		head := writersLink.Client.Get(t.Context(), writer.Feed.HeadKey()).Val()
		if reader.Feed.CaughtUp(head) || reader.Feed.NearCacheFresh(time.Now()) {
			t.Error("it believes its filter or its near cache")
		}

		thaw()
		time.Sleep(NearLag / 2)
		if !reader.Feed.CaughtUp(head) || !reader.Feed.NearCacheFresh(time.Now()) || filter.Absent("2") || version.Load() == before {
			t.Error("it has not caught up")
		}
	})
}
