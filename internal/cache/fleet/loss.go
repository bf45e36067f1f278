package fleet

import (
	"slices"
	"time"
)

// showsLoss reports whether what a heartbeat found shows that Redis may have lost something that this member or
// another has sent. Server is Redis's present identity, or "" if that is not known. Resumed is true if an outage
// has ended since the last heartbeat.
func (h *Heartbeat) showsLoss(f found, server string, resumed bool) bool {
	last := h.last.Load()
	differs := func(other string) bool { return server != "" && other != "" && server != other }
	moved := differs(last.view.server) // there has been a restart or a failover
	// This member has been silent for so long that another may have dropped it from the roll.
	lapsed := !moved && server != "" && time.Since(last.asked) >= Timeout-HeartbeatEvery
	switch {
	case !f.intact: // a key is missing
	case f.wasMember && f.mark < f.confirmedMark: // Redis has gone back in time
	case !f.wasMember && f.confirmedMark > 0 && !lapsed: // this member is missing, and nobody can have dropped it
	case differs(f.server) && f.server != last.view.server: // the data is from a server unknown to this member
	case resumed && server == "": // this may be another server than before the outage
	case moved && !h.marksWouldShowLoss(resumed):
	default:
		return false
	}
	return true
}

// marksWouldShowLoss reports whether, after a change of server, the members' marks are enough to tell if the new
// Redis has all that the old one had. They are not in two cases. After a failover that broke no connection, some
// members may still be writing to the old server. And a member that came and went since the last view is not there
// to compare its mark; the journal's count of joins reveals such a member.
func (h *Heartbeat) marksWouldShowLoss(resumed bool) bool {
	if !resumed {
		return false
	}
	joins, known := h.cfg.Journal.Joins()
	return !h.cfg.Journal.Usable() || known && joins == h.last.Load().view.Joins
}

// ReportLoss says that the feed has gone back in time, which the marks may fail to show. The next tick resets the
// cache.
func (h *Heartbeat) ReportLoss() {
	h.lossReported.Store(true)
	h.Doubt()
}

// repair makes up for a loss of data in Redis, and returns a view from after the repair.
func (h *Heartbeat) repair(v View, server string) (View, error) {
	if err := h.restore(v); err != nil {
		return v, err
	}
	next, err := h.send(server)
	h.lost = err != nil || !next.found.intact
	next.found = v.found
	return next, err
}

// restore puts the members of the last view back in the roll, and resets the cache.
func (h *Heartbeat) restore(v View) error {
	last := h.last.Load().view
	if last.Now != 0 { // a fleet's first start is not worth a log line, or a wait
		h.cfg.Logger.Info("ginshield: invalidated the whole cache", "cause", "Redis may have lost data")
		h.Doubt()
	}
	if err := h.Member.putBack(last.Members, v.Now); err != nil {
		return err
	}
	return h.duties.Reset()
}

// dropSilentMembers removes the members that are past their deadline. If one of them may have committed a write
// that is not on record, it first resets the cache. After an outage it waits half of Timeout before it drops
// anyone, since Redis may have been away for the other members too.
func (h *Heartbeat) dropSilentMembers(v View) error {
	if v.Now-h.backSince < Timeout.Microseconds()/2 {
		return nil
	}
	silent := slices.DeleteFunc(slices.Clone(v.peers), func(p peer) bool { return p.deadline >= v.Now })
	mayHaveLostWrites := func(p peer) bool {
		journaled := p.JournaledOn != "" && p.JournaledOn == v.server && h.cfg.Journal.Usable()
		return !journaled || h.mixed.Load()
	}
	if slices.ContainsFunc(silent, mayHaveLostWrites) {
		if err := h.duties.Reset(); err != nil {
			return err
		}
		h.cfg.Logger.Info("ginshield: invalidated the whole cache",
			"cause", "an instance is gone, and no journal tells what it wrote")
	}
	for _, p := range silent {
		if err := h.Member.drop(p.id, v.Now); err != nil {
			return err
		}
		h.Wake()
	}
	return nil
}
