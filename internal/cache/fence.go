package cache

import (
	"cmp"
	"fmt"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// fenceLife outlasts the time in which an open intent is renewed, or its writer is found gone.
const fenceLife = 2 * fleet.Timeout

// fenced is a Channel whose writes also stop the instances of another protocol from caching; see fleet.Protocol.
type fenced struct {
	invalidate.Channel
	c *Coordinator
}

func (f fenced) Begin(via invalidate.Route, name string, r invalidate.Report) (invalidate.Receipt, error) {
	receipt, err := f.Channel.Begin(via, name, r)
	return receipt, cmp.Or(err, f.c.fence(via))
}

func (f fenced) End(via invalidate.Route, committed invalidate.Report, names []string) (invalidate.Receipt, error) {
	receipt, err := f.Channel.End(via, committed, names)
	return receipt, cmp.Or(err, f.c.fence(via))
}

func (f fenced) EndsLater() bool { return f.Channel.EndsLater() && !f.c.Mixed() }

func (c *Coordinator) fence(via invalidate.Route) error {
	if !c.Mixed() {
		return nil
	}
	entries := c.Store
	if via == invalidate.InBackground {
		entries = c.BackgroundStore
	}
	intent := fmt.Sprintf(fleet.ForeignIntent, time.Now().Add(fenceLife).UnixMilli())
	if err := entries.Write(store.Item{Key: c.Prefix + fleet.ForeignKey, Value: intent, TTL: fenceLife}); err != nil || c.Feed == nil {
		return err
	}
	return c.Feed.SendForeignReset(via)
}
