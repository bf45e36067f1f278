package depend

import (
	"iter"
	"time"
)

// Judge reports whether an entry is still valid; see View. If the log has not changed since the memo's entry was
// last found valid, Judge takes no lock.
func (l *Log) Judge(set *Set, memo *Memo, by Strictness) Judgement {
	if memo == nil {
		memo = new(Memo)
	}
	if memo.revision.Load() == l.revision.Load() {
		return Judgement{}
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	if j := l.judgeByIntents(set.Dependencies, by); !j.Holds() {
		return j
	}
	since := max(set.Position, Position(memo.position.Load()))
	if set.Incarnation != l.incarnation || since < l.floor {
		return Judgement{Verdict: Changed}
	}
	for t, d := range l.logsOf(set.Dependencies, by) {
		if t.hasChanged(d, since) {
			return Judgement{Changed, d.Table}
		}
	}
	if by == PurgesOnly {
		return Judgement{}
	}
	for _, need := range set.Needs {
		if t := l.tables[need.Table]; t != nil && t.hasRetired(need.Need, since) {
			return Judgement{Verdict: Changed}
		}
	}
	memo.position.Store(uint64(l.position))
	memo.revision.Store(l.revision.Load())
	return Judgement{}
}

// logsOf yields each dependency together with the log of its table. It skips the tables that the strictness
// ignores, and those that have never been written.
func (l *Log) logsOf(dependencies []Dependency, by Strictness) iter.Seq2[*tableLog, *Dependency] {
	return func(yield func(*tableLog, *Dependency) bool) {
		for i := range dependencies {
			d := &dependencies[i]
			t := l.tables[d.Table]
			if t == nil || !by.Covers(d.Table) {
				continue
			}
			if !yield(t, d) {
				return
			}
		}
	}
}

// judgeByIntents returns the worst verdict that the open intents give on any of the dependencies. The caller holds mu.
func (l *Log) judgeByIntents(dependencies []Dependency, by Strictness) (j Judgement) {
	if len(l.intents) == 0 {
		return j
	}
	for t, d := range l.logsOf(dependencies, by) {
		if verdict := t.judgeByIntents(d); verdict > j.Verdict {
			j = Judgement{verdict, d.Table}
		}
	}
	return j
}

// Start returns the state of the log before a load; see View.
func (l *Log) Start(known []Dependency) Start {
	l.mu.RLock()
	defer l.mu.RUnlock()
	start := Start{Incarnation: l.incarnation, Position: l.position, Time: time.Now().UnixMilli()}
	start.Verdict = l.judgeByIntents(known, AnyChange).Verdict
	if start.Verdict != Current {
		return start
	}
	for t, d := range l.logsOf(known, AnyChange) {
		start.Version = max(start.Version, uint64(t.lastChange(d)))
	}
	start.Version++ // 0 is kept for an open intent
	return start
}

// AwaitCommit returns once the set is no longer Committing, or after CommitWait.
func (l *Log) AwaitCommit(set *Set) {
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

// nextClose returns a channel that is closed when any intent next ends. It returns nil if the set is not Committing.
func (l *Log) nextClose(set *Set) <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.judgeByIntents(set.Dependencies, AnyChange).Verdict != Committing {
		return nil
	}
	if l.closed == nil {
		l.closed = make(chan struct{})
	}
	return l.closed
}
