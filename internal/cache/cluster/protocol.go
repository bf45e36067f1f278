package cluster

import (
	"slices"
	"strings"
)

// Protocol starts the name of every member. Change it with any change to how instances
// tell each other of writes: to version keys, events, catalog items or folding.
//
// Nothing is translated between protocols. While the membership has two, neither side can rely
// on hearing the other's writes, so nobody caches, and afterwards the whole cache is flushed.
// A member that does not know this rule is stopped by a write intent on the epoch.
const Protocol = "2."

func (v View) hasOtherProtocols() bool {
	return slices.ContainsFunc(v.Members, func(id string) bool { return !strings.HasPrefix(id, Protocol) })
}

// fenceOtherProtocols applies that rule to a view. It follows makeGood, whose flush removes the intent.
func (h *Heartbeat) fenceOtherProtocols(v View) error {
	wasMixed := h.mixed.Load()
	switch {
	case v.hasOtherProtocols():
		if !wasMixed {
			h.cfg.Logger.Warn("ginshield: an instance of another release shares this prefix; nothing is cached until it has gone")
		}
		h.mixed.Store(true)
		return h.invalidator.Fence(!wasMixed)
	case wasMixed:
		h.cfg.Logger.Info("ginshield: the last instance of another release has gone; the cache starts empty")
		h.invalidator.RequireRetry(FlushAll)
		h.mixed.Store(false)
		return h.invalidator.Retry()
	}
	return nil
}
