package fleet

import (
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// tick sends a heartbeat, and applies the view that comes back. Settled means that
// nothing is awaited of other instances.
func (h *Heartbeat) tick() (settled bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.cfg.Tasks.Context().Err(); err != nil {
		return false, err
	}
	return h.beat()
}

// beat is tick for a caller that holds mu.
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
	settled = h.resumedAt == 0 && h.established.Load() && len(h.cfg.Needs.waiting()) == 0
	// The others must see a new member at once, or a restart of Redis could erase its whole life unnoticed.
	return settled, h.wakePeersUnless(settled && a.view.found.wasMember)
}

// renew sends a heartbeat, repairs what that shows to be lost, and takes on the catalog.
func (h *Heartbeat) renew(outages uint64) (*answer, error) {
	server, err := h.cfg.Redis.Identity()
	if err != nil {
		return nil, err
	}
	if err := h.declareNeeds(); err != nil {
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
		if next.view, err = h.repair(next.view, server); err != nil {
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
	s := standing{Applied: h.applied.Now, Catalog: h.register.version}
	if h.cfg.Journal.Usable() {
		s.JournaledOn = server
	}
	if h.established.Load() {
		s.EstablishedOn = h.database
	}
	return h.Member.heartbeat(s, server, max(h.join, h.last.Load().view.Joins))
}

// declareNeeds sends those that the catalog lacks.
func (h *Heartbeat) declareNeeds() error {
	missing := slices.DeleteFunc(h.cfg.Needs.waiting(), func(need depend.Need) bool { return h.register.stamps[need] != 0 })
	if len(missing) > 0 {
		h.peersWoken = time.Time{}
	}
	return h.register.declare(missing)
}

// readCatalog takes on a view's catalog, and gives each need that every member has its stamp.
// A need that is met stays so when a member joins, since that reads the catalog before it writes.
func (h *Heartbeat) readCatalog(v View) error {
	needs, doubtful := h.cfg.Needs, h.cfg.Needs.waiting()
	if v.catalog.Edition != h.register.version.Edition {
		doubtful = needs.all()
	}
	catalog, err := h.register.read(v.catalog, needs.Catalog())
	if err != nil {
		return err
	}
	if v.hasOtherProtocols() && catalog.Tables[AnyTable] == nil { // nobody knows what those cache
		catalog = catalog.With(depend.Need{Table: AnyTable})
	}
	if catalog != needs.Catalog() {
		needs.setCatalog(catalog)
	}
	knownUpTo := v.knownUpTo()
	needs.restamp(doubtful, func(need depend.Need, old depend.Stamp) depend.Stamp {
		if stamp := h.register.stamps[need]; stamp == old || stamp <= knownUpTo {
			return stamp
		}
		return 0
	})
	return nil
}

// apply does all that a view asks for, and sends what is pending.
func (h *Heartbeat) apply(a *answer) error {
	steps := []func(View) error{
		func(View) error { return h.duties.Retry() },
		h.dropSilentMembers,
		h.followProtocols,
		h.establish,
		h.renewNeeds,
		func(v View) error { return h.duties.OnView(v, a.asked) },
	}
	for _, step := range steps {
		if err := step(a.view); err != nil {
			return err
		}
	}
	return nil
}

// renewNeeds keeps this instance's in the catalog, and retires those that nobody has.
func (h *Heartbeat) renewNeeds(v View) error {
	if h.renewedAt == 0 { // a new instance has not declared its own yet
		h.renewedAt = v.Now
	}
	if v.Now-h.renewedAt < renewEvery.Microseconds() {
		return nil
	}
	if err := h.register.declare(h.cfg.Needs.all()); err != nil {
		return err
	}
	h.renewedAt = v.Now
	return h.register.retire(v.Now, h.duties.ResetFilter)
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
