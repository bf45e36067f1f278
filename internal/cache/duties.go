package cache

import (
	"time"

	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// duties is the Coordinator as the heartbeat sees it. It implements fleet.Duties.
type duties struct {
	*invalidate.Invalidator
	c *Coordinator
}

func (d duties) Reset(extent fleet.Reset) error {
	if err := d.c.Feed.Reset(extent); err != nil {
		return err
	}
	d.c.Feed.CatchUp() // for the reads that take no lease
	return d.c.fence(invalidate.InBackground)
}

func (d duties) ResetFilter(table, column string) error {
	return d.c.Feed.Send(feed.AddedEvents(invalidate.NewKeys{Filter: invalidate.FilterOf(table, column), Unknown: true})...)
}

func (d duties) InvalidateTables(names []string) error {
	set := d.NewChangeSet()
	for _, name := range names {
		set.Anything(set.Catalog().Table(name))
	}
	return d.Forward(set)
}

func (d duties) OnView(v fleet.View, asked time.Time) error {
	d.c.recall.OnView(v, asked)
	return d.c.Feed.EndOrphans(v.Members, d.IsOpen)
}

func (d duties) WakePeers() error { return d.c.Feed.Send(feed.WantHeartbeat{}) }

// listener is the Coordinator as the feed sees it. It implements feed.Listener.
type listener struct{ c *Coordinator }

func (l listener) Hear(e feed.Event) {
	if _, isReset := e.(feed.Reset); isReset {
		l.c.resets.Add(1)
	}
	l.c.filters.Hear(e)
	if l.c.recall != nil {
		l.c.recall.Hear(e)
	}
}

func (l listener) Missed() {
	l.c.resets.Add(1)
	l.c.recall.Begin()
}

func (l listener) Publishing(events []feed.Event) (done func()) { return l.c.recall.Remember(events) }
