package fleet

import (
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// Protocol starts the name of every member. Change it with any change to how instances
// tell each other of writes: to events, needs, hashes or folding.
//
// Nothing is translated between protocols. While the roll has two, neither side can rely on hearing
// the other's writes. So this side caches nothing, and afterwards invalidates the whole cache.
const Protocol = "3."

// A member of a protocol that lacks this rule would go on caching. So while there is a member of another protocol,
// each write puts an intent in that protocol's format (ForeignIntent) on the key that all its entries depend on
// (ForeignKey). The write also sends the message that resets its filters and near caches (ForeignReset).
const (
	ForeignKey    = ":epoch"
	ForeignIntent = "pending:long:%d;" // with its deadline, in Unix milliseconds
	ForeignReset  = "all"
)

func (v View) hasOtherProtocols() bool {
	return slices.ContainsFunc(v.Members, func(id string) bool { return !strings.HasPrefix(id, Protocol) })
}

// followProtocols stops caching while a view has a member of another protocol, and resets the cache when the last
// such member has gone; see Protocol. Fields that another protocol has left in the roll cause a reset too, since
// they show that such a member has run unseen.
func (h *Heartbeat) followProtocols(v View) error {
	mixed := v.hasOtherProtocols()
	if mixed && !h.mixed.Load() {
		h.cfg.Logger.Warn("ginshield: an instance of another release shares this prefix; " +
			"nothing is cached until it has gone")
	}
	if !mixed && (h.mixed.Load() || len(v.foreign) > 0) {
		if err := h.duties.Reset(); err != nil {
			return err
		}
		if err := h.Member.deleteFields(v.foreign); err != nil {
			return err
		}
		h.cfg.Needs.Retired(depend.Need{Table: AnyTable})
		h.cfg.Logger.Info("ginshield: the last instance of another release has gone; the cache starts empty")
	}
	h.mixed.Store(mixed)
	if mixed {
		return h.duties.RenewIntents() // which renews the intent on ForeignKey too
	}
	return nil
}
