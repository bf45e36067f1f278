package cluster

import (
	"maps"
	"slices"
	"time"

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
	defer func() { h.settled = settled && err == nil }()
	declared := h.declarations.all()
	h.setCatalog(h.View(), declared)
	if h.member == nil {
		for _, d := range declared {
			d.since.Store(1)
		}
	}
	outages, reachable := h.cfg.Servers.Reach()
	switch {
	case !reachable: // an instance that cannot invalidate must not seem well
		return false, breaker.ErrDown
	case h.member == nil:
		return h.recoverAlone(outages)
	}
	l, err := h.renew(declared, outages)
	if err != nil {
		h.cfg.Redis.Trip(err) // without heartbeats, nobody would notice a writer that is gone
		return false, err
	}
	if err := h.apply(l); err != nil {
		return false, err
	}
	if h.resumedAt == 0 {
		h.recovered.Store(outages)
	}
	settled = h.resumedAt == 0 && l.view.flush() == NoFlush && h.established.Load()
	for _, d := range declared {
		settled = d.update(l.view) && settled
	}
	// The others must see a new member at once, or a restart of Redis could erase its whole life unnoticed.
	return settled, h.wakePeersUnless(settled && !l.view.joined)
}

// recoverAlone stands in for the membership where there is no Redis. Instances that share
// memcached cannot tell when all of them have sent what was pending, so they allow a period for it.
func (h *Heartbeat) recoverAlone(outages uint64) (settled bool, err error) {
	now := time.Now().UnixMicro()
	if outages != h.outages {
		h.outages, h.resumedAt = outages, now
		h.invalidator.RequireRetry(NoFlush)
	}
	if err := h.establishAlone(now); err != nil {
		return false, err
	}
	if settled = now-h.resumedAt >= HeartbeatEvery.Microseconds(); settled {
		h.recovered.Store(outages)
	}
	return settled && h.established.Load(), h.invalidator.Retry()
}

// renew sends a heartbeat, and takes on the catalog that comes back.
func (h *Heartbeat) renew(declared []*Declaration, outages uint64) (*lease, error) {
	server, err := h.cfg.Redis.Identity()
	if err != nil {
		return nil, err
	}
	last := h.lease.Load()
	r := report{
		standing: standing{server: server, joins: max(h.join, last.view.Joins), declarations: len(declared), journaled: h.cfg.Journal.Usable()},
		declared: itemsOf(declared), last: last.view, applied: h.applied,
		settled: h.settled, resumed: outages != last.outages,
	}
	if h.established.Load() {
		r.establishedOn = h.database
	}
	moved := server != "" && last.view.server != "" && server != last.view.server
	r.suspect = r.resumed && server == "" || moved && !h.marksWouldShowLoss(r)
	r.lapsed = !moved && server != "" && time.Since(last.asked) >= Timeout-HeartbeatEvery
	next := &lease{asked: time.Now(), outages: outages}
	if next.view, err = h.member.heartbeat(r); err != nil {
		return nil, err
	}
	h.setCatalog(next.view, declared)
	if next.view.joined && next.view.flush() != FlushEntries {
		h.join = 0
	}
	if h.join == 0 && r.journaled {
		h.join, _ = h.cfg.Journal.CountJoin() // otherwise at the next tick
	}
	if r.resumed || next.view.joined && last.view.Now != 0 {
		h.invalidator.RequireRetry(NoFlush) // its open intents may have expired
	}
	h.lease.Store(next)
	return next, nil
}

// marksWouldShowLoss reports whether the members can tell if another Redis has all that the
// last one had. A Cluster keeps their marks apart from most keys. After a failover that broke
// no connection, some may still be writing to the old server. And a member that came and
// went since the last view is not there to ask.
func (h *Heartbeat) marksWouldShowLoss(r report) bool {
	if !r.resumed || h.cfg.Redis.IsCluster() {
		return false
	}
	joins, known := h.cfg.Journal.Joins()
	return !r.journaled || known && joins == r.last.Joins
}

// apply does all that a view asks for, and sends what is pending.
func (h *Heartbeat) apply(l *lease) error {
	v, first := l.view, h.applied.Now == 0
	for _, step := range []func(View) error{h.makeGood, h.fenceOtherProtocols, h.establish} {
		if err := step(v); err != nil {
			return err
		}
	}
	if v.flush() != NoFlush && !first { // the flush at a fleet's first start is not worth a log line
		h.cfg.Logger.Info("ginshield: invalidated the whole cache", "cause", flushCauses[v.flush()])
	}
	h.applied = v
	h.cfg.OnView(v, l.asked)
	switch {
	case l.outages != h.outages:
		// The others may have written during the outage. Wait until each has applied
		// a view since, and so has sent what was pending, or has been found gone.
		h.outages, h.resumedAt = l.outages, v.Now
		if first {
			h.resumedAt += startWait.Microseconds() // those that started beside it have not joined yet
		}
	case v.Applied >= h.resumedAt:
		h.resumedAt = 0
	}
	return nil
}

var flushCauses = map[Flush]string{
	FlushEntries: "Redis may have lost data",
	FlushAll:     "an instance is gone, and no journal tells what it wrote",
}

// makeGood sends every invalidation that a view shows to be missing, and this instance's own.
func (h *Heartbeat) makeGood(v View) error {
	if v.flush() != NoFlush {
		h.invalidator.RequireRetry(v.flush())
	}
	if err := h.invalidator.Retry(); err != nil {
		return err
	}
	for _, id := range v.gone {
		if err := h.replay(id); err != nil {
			return err
		}
	}
	return h.cleanUpRetired(v)
}

// replay reports the commits that a member had in progress when it went.
func (h *Heartbeat) replay(id string) error {
	changeSets, complete, err := h.member.recordsOf(id)
	if err == nil && !complete {
		h.invalidator.RequireRetry(FlushAll)
		err = h.invalidator.Retry()
	}
	for i := 0; err == nil && i < len(changeSets); i++ {
		err = h.invalidator.Replay(changeSets[i])
	}
	if err != nil {
		return err
	}
	return h.member.drop(id)
}

// cleanUpRetired invalidates what was cached under retired items, since writers
// no longer do, and then removes them. A lookup that comes back starts cold, and
// the others are untouched.
func (h *Heartbeat) cleanUpRetired(v View) error {
	if len(v.retired) == 0 {
		return nil
	}
	if err := h.invalidator.InvalidateTables(v.abandoned()); err != nil {
		return err
	}
	return h.member.remove(v.retired)
}

// wakePeersUnless spares an instance that waits for the others a whole period.
func (h *Heartbeat) wakePeersUnless(settled bool) error {
	if settled {
		h.peersWoken = time.Time{}
	} else if h.HasPeers() && time.Since(h.peersWoken) > HeartbeatEvery/2 {
		h.peersWoken = time.Now()
		return h.cfg.WakePeers()
	}
	return nil
}

// setCatalog takes a view's items, and this instance's own in case Redis has not heard of
// them yet. It keeps the old pointer if nothing changed, which is how writers tell.
func (h *Heartbeat) setCatalog(v View, declared []*Declaration) {
	next := NewCatalog(slices.AppendSeq(itemsOf(declared), maps.Keys(v.items)))
	if !maps.EqualFunc(next.Tables, h.Catalog().Tables, (*Table).equal) {
		h.catalog.Store(next)
		h.invalidator.ExtendUntracked()
	}
}
