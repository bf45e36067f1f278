package cache

import (
	"cmp"
	"fmt"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// fenceLife is the TTL of the intent that fence writes. It is longer than it takes for an open intent to be
// renewed, or for its writer to be found gone.
const fenceLife = 2 * fleet.Timeout

// fenced is a Channel that also calls fence at each Begin and End, so that instances of another protocol do not
// serve what this instance has changed; see fleet.Protocol.
type fenced struct {
	invalidate.Channel
	c *Coordinator
}

func (f fenced) Begin(via invalidate.Route, name string, r invalidate.Report) (invalidate.Receipt, error) {
	receipt, err := f.Channel.Begin(via, name, r)
	fenceErr := f.c.fence(via)
	return receipt, cmp.Or(err, fenceErr)
}

func (f fenced) End(via invalidate.Route, committed invalidate.Report, names []string) (invalidate.Receipt, error) {
	receipt, err := f.Channel.End(via, committed, names)
	fenceErr := f.c.fence(via)
	return receipt, cmp.Or(err, fenceErr)
}

func (f fenced) EndsLater() bool { return f.Channel.EndsLater() && !f.c.Mixed() }

// fence stops the instances of another protocol from caching, if there are any. It writes an intent in their
// format to the key that all their entries depend on, and with Redis tells them to empty their memory.
func (c *Coordinator) fence(via invalidate.Route) error {
	if !c.Mixed() {
		return nil
	}
	entries := c.Store
	if via == invalidate.InBackground {
		entries = c.BackgroundStore
	}
	intent := fmt.Sprintf(fleet.ForeignIntent, time.Now().Add(fenceLife).UnixMilli())
	if err := entries.Write(store.Item{Key: c.Prefix + fleet.ForeignKey, Value: intent, TTL: fenceLife}); err != nil {
		return err
	}
	if c.Feed == nil {
		return nil
	}
	return c.Feed.SendForeignReset(via)
}
