package fleet

import (
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// tick sends a heartbeat, and applies the view that comes back. Settled means that
// nothing is awaited of other instances.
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
	h.awaitPeers(a, outages+doubts)
	met := h.cfg.Needs.meet(a.view.cataloged)
	settled = h.resumedAt == 0 && h.established.Load() && (met || h.mixed.Load())
	// The others must see a new member at once, or a restart of Redis could erase its whole life unnoticed.
	return settled, h.wakePeersUnless(settled && a.view.found.wasMember)
}

// renew sends a heartbeat, repairs what that shows to be lost, and takes on the catalog.
func (h *Heartbeat) renew(outages uint64) (*answer, error) {
	server, err := h.cfg.Redis.Identity()
	if err != nil {
		return nil, err
	}
	last, next := h.last.Load(), &answer{asked: time.Now(), outages: outages}
	resumed := outages != last.outages
	next.view, err = h.send(server)
	if err != nil {
		return nil, err
	}
	found := next.view.found
	reported := h.lossReported.Swap(false)
	h.lost = h.lost || reported || h.showsLoss(found, server, resumed)
	if !found.wasMember && !h.lost {
		h.join = 0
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
	if h.join == 0 && h.cfg.Journal.Usable() {
		h.join, _ = h.cfg.Journal.CountJoin() // otherwise at the next tick
	}
	if resumed {
		h.backSince = next.view.Now
	}
	h.last.Store(next)
	return next, nil
}

func (h *Heartbeat) send(server string) (View, error) {
	s := standing{Applied: h.applied.Now, Catalog: h.cataloged}
	if h.cfg.Journal.Usable() {
		s.JournaledOn = server
	}
	if h.established.Load() {
		s.EstablishedOn = h.database
	}
	return h.Member.heartbeat(s, server, max(h.join, h.last.Load().view.Joins))
}

// readCatalog gives writers the catalog. The feed keeps that current, but needs may have
// been met without this instance while it was no member.
func (h *Heartbeat) readCatalog(v View) error {
	if !h.Current() {
		if err := h.duties.ReadNeeds(); err != nil {
			return err
		}
	}
	if v.hasOtherProtocols() { // nobody knows what those cache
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

// declareNeeds keeps this instance's in the catalog, and retires those that nobody has.
func (h *Heartbeat) declareNeeds() error {
	declare, retire := h.cfg.Needs.due()
	return errors.Join(h.duties.Declare(declare), h.duties.Retire(retire))
}

// awaitPeers follows an applied view. The others may have written during an outage, so the cache is believed only
// when each has applied a view since, and so has sent what was pending, or has been found gone.
func (h *Heartbeat) awaitPeers(a *answer, troubles uint64) {
	v, first := a.view, h.applied.Now == 0
	h.applied = v
	switch {
	case first && a.outages > 0: // those that started beside it have not joined yet
		h.resumedAt = v.Now + startWait.Microseconds()
	case troubles != h.troubles:
		h.resumedAt = max(h.resumedAt, v.Now)
	case v.Applied >= h.resumedAt:
		h.resumedAt = 0
	}
	h.troubles = troubles
	if h.resumedAt == 0 {
		h.recovered.Store(troubles)
	}
}

// wakePeersUnless spares an instance that waits for the others a whole period.
func (h *Heartbeat) wakePeersUnless(settled bool) error {
	if settled {
		h.peersWoken = time.Time{}
	} else if h.HasPeers() && time.Since(h.peersWoken) > HeartbeatEvery/2 {
		h.peersWoken = time.Now()
		return h.duties.WakePeers()
	}
	return nil
}
