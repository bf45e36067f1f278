package fleet

import (
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// tick sends a heartbeat, and applies the view that comes back. Settled is true if this instance is not waiting
// for anything from the others.
func (h *Heartbeat) tick() (settled bool, err error) {
	defer h.lock()()
	if err := h.cfg.Tasks.Context().Err(); err != nil {
		return false, err
	}
	return h.beat()
}

// beat is tick for a caller that holds the lock.
func (h *Heartbeat) beat() (settled bool, err error) {
	reachable := h.cfg.Redis.Reachable()
	outages, doubts := h.cfg.Redis.Outages(), h.doubts.Load()
	if !reachable {
		return false, breaker.ErrDown
	}
	a, err := h.renew(outages)
	if err != nil {
		h.cfg.Redis.Trip(err) // without heartbeats, nobody would notice a writer that is gone
		return false, err
	}
	if err := h.apply(a); err != nil {
		return false, err
	}
	h.trackRecovery(a, outages+doubts)
	met := h.cfg.Needs.meet(a.view.cataloged)
	settled = h.resumedAt == 0 && h.established.Load() && (met || h.mixed.Load())
	// The others must see a new member at once, or a restart of Redis could erase its whole life unnoticed.
	return settled, h.wakePeersUnless(settled && a.view.found.wasMember)
}

// renew sends a heartbeat, repairs any loss of data that the answer shows, and brings the catalog up to date.
func (h *Heartbeat) renew(outages uint64) (*answer, error) {
	server, err := h.cfg.Redis.Identity()
	if err != nil {
		return nil, err
	}
	last := h.last.Load()
	next := &answer{asked: time.Now(), outages: outages}
	resumed := outages != last.outages
	next.view, err = h.send(server)
	if err != nil {
		return nil, err
	}
	found := next.view.found
	reported := h.lossReported.Swap(false)
	h.lost = h.lost || reported || h.showsLoss(found, server, resumed)
	if !found.wasMember && !h.lost {
		h.joinNumber = 0
	}
	if resumed || h.lost || !found.wasMember {
		h.duties.RequireRetry()
	}
	if h.lost {
		next.view, err = h.repair(next.view, server)
		if err != nil {
			return nil, err
		}
	}
	if err := h.readCatalog(next.view); err != nil {
		return nil, err
	}
	if h.joinNumber == 0 && h.cfg.Journal.Usable() {
		h.joinNumber, _ = h.cfg.Journal.CountJoin() // after a failure, the next tick tries again
	}
	if resumed {
		h.backSince = next.view.Now
	}
	h.last.Store(next)
	return next, nil
}

// send sends one heartbeat with this instance's present status.
func (h *Heartbeat) send(server string) (View, error) {
	s := status{Applied: h.applied.Now, Catalog: h.cataloged}
	if h.cfg.Journal.Usable() {
		s.JournaledOn = server
	}
	if h.established.Load() {
		s.EstablishedOn = h.database
	}
	return h.Member.heartbeat(s, server, max(h.joinNumber, h.last.Load().view.Joins))
}

// readCatalog gives writers the latest catalog. The feed normally keeps the needs current. But needs may have been
// met without this instance while it was not a member, so it then reads them from Redis.
func (h *Heartbeat) readCatalog(v View) error {
	if !h.Current() {
		if err := h.duties.ReadNeeds(); err != nil {
			return err
		}
	}
	if v.hasOtherProtocols() { // what those members cache is not known
		h.cfg.Needs.Declared(0, depend.Need{Table: AnyTable})
	}
	heard, cutoff := h.duties.Heard()
	h.cataloged = heard
	h.cfg.Needs.update(cutoff)
	return nil
}

// apply does all that a view asks for, and sends what is pending.
func (h *Heartbeat) apply(a *answer) error {
	steps := []func(View) error{
		func(View) error { return h.duties.Retry() },
		h.dropSilentMembers,
		h.followProtocols,
		h.establish,
		func(View) error { return h.declareNeeds() },
		func(v View) error { return h.duties.EndOrphans(v.Members) },
	}
	for _, step := range steps {
		if err := step(a.view); err != nil {
			return err
		}
	}
	return nil
}

// declareNeeds keeps this instance's needs in the catalog, and retires the needs that no instance has renewed.
func (h *Heartbeat) declareNeeds() error {
	declare, retire := h.cfg.Needs.due()
	declareErr := h.duties.Declare(declare)
	retireErr := h.duties.Retire(retire)
	return errors.Join(declareErr, retireErr)
}

// trackRecovery notes that a view has been applied, and decides whether the fleet has recovered from the given
// number of outages and doubts. The other instances may have written during an outage. So the cache is trusted
// only when each of them has either been found gone, or applied a view since, and so has sent what was pending.
func (h *Heartbeat) trackRecovery(a *answer, disruptions uint64) {
	v := a.view
	first := h.applied.Now == 0
	h.applied = v
	switch {
	case first && a.outages > 0: // other instances that started during the outage may not have joined yet
		h.resumedAt = v.Now + startWait.Microseconds()
	case disruptions != h.disruptions:
		h.resumedAt = max(h.resumedAt, v.Now)
	case v.Applied >= h.resumedAt:
		h.resumedAt = 0
	}
	h.disruptions = disruptions
	if h.resumedAt == 0 {
		h.recovered.Store(disruptions)
	}
}

// wakePeersUnless asks the other instances for their heartbeats if this instance is not settled, so that it need
// not wait a whole period for them. It asks at most twice in a period.
func (h *Heartbeat) wakePeersUnless(settled bool) error {
	if settled {
		h.peersWoken = time.Time{}
	} else if h.HasPeers() && time.Since(h.peersWoken) > HeartbeatEvery/2 {
		h.peersWoken = time.Now()
		return h.duties.WakePeers()
	}
	return nil
}
