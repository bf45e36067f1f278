package invalidate

import (
	"cmp"
	"slices"
	"time"
)

// notice is one call of Channel.Begin for an Intent. The intent's mutex guards the notice until done is closed.
type notice struct {
	name   string
	report Report
	madeAt time.Time
	// renewal is true if the notice repeats an earlier one, as background work. No request may wait for a renewal.
	renewal bool

	done     chan struct{}
	answered bool
	receipt  Receipt
	err      error
	// overtaken is true if the intent ended while the call was in flight. The notice's sender must then end it.
	overtaken bool
}

func newNotice(name string, r Report) *notice {
	return &notice{name: name, report: r, madeAt: time.Now(), done: make(chan struct{})}
}

// add adds a notice for a report, which the caller must then send. The caller holds mu.
func (in *Intent) add(r Report) *notice {
	in.announced.add(r)
	r = in.announced.widened(r) // otherwise announced could cover more than has been sent
	r.Slow = in.commit == Untracked
	n := newNotice(in.inv.cfg.Channel.NewName(), r)
	in.notices = append(in.notices, n)
	return n
}

// takeNames forgets the notices, and returns the names that the caller must end. A notice that is still in flight
// is left for its sender to end. The caller holds mu.
func (in *Intent) takeNames() (names []string) {
	for _, n := range in.notices {
		n.overtaken = !n.answered
		if n.answered {
			names = append(names, n.name)
		}
	}
	in.notices, in.announced = nil, ChangeSet{}
	return names
}

// send calls Channel.Begin for a notice, and records the answer in the notice.
func (in *Intent) send(via Route, n *notice) {
	receipt, err := in.inv.cfg.Channel.Begin(via, n.name, n.report)
	if err != nil {
		in.inv.RequireRetry()
	}
	in.mu.Lock()
	n.answered = true
	n.receipt, n.err = receipt, err
	overtaken := n.overtaken
	in.mu.Unlock()
	close(n.done)
	if overtaken {
		in.inv.endLater(Report{}, []string{n.name})
	}
}

// await waits for the answers to some notices, and combines their receipts. The result is Recorded only if they
// all are, and has the latest LeasesEndAt.
func await(notices []*notice) Receipt {
	all := Receipt{Recorded: true}
	for _, n := range notices {
		<-n.done
		all.Recorded = all.Recorded && n.receipt.Recorded
		all.LeasesEndAt = later(all.LeasesEndAt, n.receipt.LeasesEndAt)
	}
	return all
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// Renew announces the intent again, as background work. That stops readers from serving whatever they cached while
// the channel lacked the intent.
func (in *Intent) Renew() (err error) {
	var again []*notice
	in.mu.Lock()
	for i, n := range in.notices {
		if n.answered {
			in.notices[i] = newNotice(n.name, n.report)
			in.notices[i].renewal = true
			again = append(again, in.notices[i])
		}
	}
	in.mu.Unlock()
	for _, n := range again {
		in.send(InBackground, n)
		err = cmp.Or(err, n.err)
	}
	return err
}

func (in *Intent) has(name string) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.ContainsFunc(in.notices, func(n *notice) bool { return n.name == name })
}

// endLater calls Channel.End in the background. If the call fails, the change and the names become pending.
func (inv *Invalidator) endLater(committed Report, names []string) {
	if len(names) == 0 {
		return
	}
	inv.cfg.Finishing.Go(func() {
		if _, err := inv.end(InBackground, committed, names); err != nil {
			var set ChangeSet
			set.add(committed)
			inv.addPending(&set, names)
		}
	})
}
