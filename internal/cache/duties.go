package cache

import (
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// duties implements fleet.Duties, which is the work that the heartbeat asks of the rest of the cache. Most of its
// methods come from the two embedded types.
type duties struct {
	*invalidate.Invalidator
	*feed.Feed
	c *Coordinator
}

func (d duties) Reset() error {
	if err := d.Feed.Reset(); err != nil {
		return err
	}
	d.CatchUp() // so that reads without a lease see the reset too
	return d.c.fence(invalidate.InBackground)
}

func (d duties) InvalidateTables(names []string) error {
	set := d.NewChangeSet()
	for _, name := range names {
		set.Anything(set.Catalog().Table(name))
	}
	return d.Forward(set)
}

func (d duties) EndOrphans(members []string) error { return d.Feed.EndOrphans(members, d.IsOpen) }

func (d duties) WakePeers() error { return d.Send(feed.WantHeartbeat{}) }
