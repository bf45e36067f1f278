package fleet

import (
	"slices"
	"time"
)

// showsLoss reports whether Redis may have lost something that this member or another has sent. Server
// is its identity now, and resumed is true if an outage has ended since the last heartbeat.
func (h *Heartbeat) showsLoss(f found, server string, resumed bool) bool {
	last := h.last.Load()
	differs := func(other string) bool { return server != "" && other != "" && server != other }
	moved := differs(last.view.server)
	lapsed := !moved && server != "" && time.Since(last.asked) >= Timeout-HeartbeatEvery
	switch {
	case !f.intact:
	case f.wasMember && f.mark < f.confirmedMark: // it has gone back in time
	case !f.wasMember && f.confirmedMark > 0 && !lapsed: // nobody can have found this member gone
	case differs(f.server) && f.server != last.view.server: // its data is from a server that this member has not seen
	case resumed && server == "": // it may be another
	case moved && !h.marksWouldShowLoss(resumed):
	default:
		return false
	}
	return true
}

// marksWouldShowLoss reports whether the members can tell if another Redis has all that the
// last one had. After a failover that broke no connection, some may still be writing to the
// old server. And a member that came and went since the last view is not there to ask.
func (h *Heartbeat) marksWouldShowLoss(resumed bool) bool {
	if !resumed {
		return false
	}
	joins, known := h.cfg.Journal.Joins()
	return !h.cfg.Journal.Usable() || known && joins == h.last.Load().view.Joins
}

// ReportLoss says that the feed has gone back in time, which no mark may show.
func (h *Heartbeat) ReportLoss() {
	h.lossReported.Store(true)
	h.Doubt()
}

// repair makes up for a loss of data, and returns a view from after that.
func (h *Heartbeat) repair(v View, server string) (View, error) {
	if err := h.restore(v); err != nil {
		return v, err
	}
	next, err := h.send(server)
	h.lost = err != nil || !next.found.intact
	next.found = v.found
	return next, err
}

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

// dropSilentMembers removes those that are past their deadline. After an outage it gives them
// a while, since Redis may have been away for them too.
func (h *Heartbeat) dropSilentMembers(v View) error {
	if v.Now-h.backSince < Timeout.Microseconds()/2 {
		return nil
	}
	silent := slices.DeleteFunc(slices.Clone(v.peers), func(p peer) bool { return p.deadline >= v.Now })
	isUnheard := func(p peer) bool { return p.JournaledOn == "" || p.JournaledOn != v.server || !h.cfg.Journal.Usable() }
	if slices.ContainsFunc(silent, isUnheard) || len(silent) > 0 && h.mixed.Load() {
		if err := h.duties.Reset(); err != nil {
			return err
		}
		h.cfg.Logger.Info("ginshield: invalidated the whole cache", "cause", "an instance is gone, and no journal tells what it wrote")
	}
	for _, p := range silent {
		if err := h.Member.drop(p.id, v.Now); err != nil {
			return err
		}
		h.Wake()
	}
	return nil
}
