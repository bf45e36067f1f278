package depend

import "time"

// Judge is as in View. It does not look at the set's needs.
func (l *Log) Judge(set Set, memo *Memo, by Strictness) Judgement {
	if memo.log.Load() == l.revision.Load() {
		return Judgement{}
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	if j := l.judgeByIntents(set, by); !j.Holds() {
		return j
	}
	since := max(set.Position(), Position(memo.position.Load()))
	if set.Incarnation() != l.incarnation || since < l.floor {
		return Judgement{Verdict: Changed}
	}
	for d := range set.dependencies(by) {
		if t := l.tables[d.table]; t != nil && t.hasChanged(d, since) {
			return Judgement{Changed, d.table}
		}
	}
	if by == AnyChange {
		memo.position.Store(uint64(l.position))
		memo.log.Store(l.revision.Load())
	}
	return Judgement{}
}

func (l *Log) judgeByIntents(set Set, by Strictness) (j Judgement) {
	if len(l.intents) == 0 {
		return j
	}
	for d := range set.dependencies(by) {
		t := l.tables[d.table]
		if t == nil {
			continue
		}
		if verdict := t.judgeByIntents(d); verdict > j.Verdict {
			j = Judgement{verdict, d.table}
		}
	}
	return j
}

// Start is as in View.
func (l *Log) Start(known Set) Start {
	l.mu.RLock()
	defer l.mu.RUnlock()
	start := Start{Incarnation: l.incarnation, Position: l.position, Time: time.Now().UnixMilli()}
	start.Verdict = l.judgeByIntents(known, AnyChange).Verdict
	if start.Verdict != Current {
		return start
	}
	for d := range known.dependencies(AnyChange) {
		if t := l.tables[d.table]; t != nil {
			start.Version = max(start.Version, uint64(t.lastChange(d)))
		}
	}
	start.Version++
	return start
}

// AwaitCommit is as in View.
func (l *Log) AwaitCommit(set Set) {
	timeout := time.NewTimer(CommitWait)
	defer timeout.Stop()
	for {
		closed := l.nextClose(set)
		if closed == nil {
			return
		}
		select {
		case <-closed:
		case <-timeout.C:
			return
		}
	}
}

// nextClose returns a channel that is closed with the next intent, or nil unless the set is Committing.
func (l *Log) nextClose(set Set) <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.judgeByIntents(set, AnyChange).Verdict != Committing {
		return nil
	}
	if l.closed == nil {
		l.closed = make(chan struct{})
	}
	return l.closed
}
