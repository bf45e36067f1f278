package cacheaside

import (
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// stored is what one read of the store says, besides each key's version and entry.
type stored struct {
	shared invalidate.Shared
	// versions is the values of the shared version keys.
	versions []string
	// tables is the values of the epoch and of the versions of the lookup's tables.
	tables []string
	// judged is true if the tracker knows of every write that had returned by then.
	judged bool
	// filterIsCurrent is true if the filter has every key that was announced by then.
	filterIsCurrent bool
	now             int64
}

// fromStore reads the shared versions, each key's version and entry, and for the
// sake of the filter and of a Query the head of the feed.
func (rd *reader[V, K]) fromStore(who caller, reads []keyRead[V, K]) {
	coordinator, names := rd.cache.coordinator, rd.names
	common := len(names.sharedVersions) + len(names.tableVersions)
	most := common + 2*len(reads) + 1
	buffer := make([]string, 2*most)
	keys, values := append(append(buffer[:0:most], names.sharedVersions...), names.tableVersions...), buffer[most:]
	anyAbsent := false
	for i := range reads {
		if r := &reads[i]; !r.answered {
			keys, anyAbsent = append(keys, r.names.versionKey, r.names.entryKey), anyAbsent || r.absent
		}
	}
	headAt := len(keys)
	if (anyAbsent || rd.tracker != nil) && coordinator.Feed.HeadKey() != "" {
		keys = append(keys, coordinator.Feed.HeadKey())
	}
	if headAt == common || coordinator.Store.Read(keys, values) != nil || !rd.caching() {
		return
	}

	found := stored{versions: values[:len(names.sharedVersions)], tables: values[:common]}
	found.shared = invalidate.ParseShared(found.versions)
	if rd.tracker != nil { // the epoch is the last of a Query's shared versions
		found.tables, found.judged = found.tables[len(names.sharedVersions)-1:], rd.tracker.CatchUp(values[headAt])
	}
	found.now = coordinator.Feed.Now().UnixMilli()
	found.filterIsCurrent = anyAbsent && (found.judged || coordinator.Feed.CaughtUp(values[headAt]))
	values = values[common:]
	for i := range reads {
		r := &reads[i]
		if r.answered {
			continue
		}
		version, sealedEntry := values[0], values[1]
		values, r.snapshot, r.entryHead, r.judged = values[2:], found.shared.With(version), store.Head(sealedEntry), found.judged
		rd.answerFrom(found, who, r, version, sealedEntry)
	}
}

// answerFrom answers one key by its entry if it can, or else by the filter.
func (rd *reader[V, K]) answerFrom(found stored, who caller, r *keyRead[V, K], version, sealedEntry string) {
	if e, valid := rd.open(r, found, sealedEntry); valid && rd.takeEntry(who, r, e, found) {
		return
	}
	if r.miss.reason == missCorrupt {
		rd.counts.corrupt.Add(1)
	}
	// A commit in progress has not announced its keys yet.
	if r.absent && found.filterIsCurrent && !invalidate.ParseShared(found.tables).CommitInProgress(version) && rd.filter.Absent(r.names.filterKey) {
		rd.counts.filtered.Inc()
		r.ruleOut()
	}
}

// open returns a key's entry if no write has invalidated it, and otherwise notes why it is a miss.
func (rd *reader[V, K]) open(r *keyRead[V, K], found stored, sealedEntry string) (_ entry.Entry, valid bool) {
	e, err := entry.Open(r.names.entryKey, sealedEntry, r.snapshot, found.now)
	if err != nil {
		r.miss = rd.missOf(r, found, e, err)
		return e, false
	}
	if rd.tracker != nil && !found.judged {
		return e, false
	}
	judgement := rd.judge(r, e, found.now)
	if !judgement.Holds() {
		r.miss = missJudged(judgement)
	}
	return e, judgement.Holds()
}

// takeEntry answers from an entry if it may be served, and notes whether it is due.
func (rd *reader[V, K]) takeEntry(who caller, r *keyRead[V, K], e entry.Entry, found stored) (served bool) {
	now := found.now
	if !r.lifetime.Servable(e, now) {
		r.miss.reason = missExpired
		return false
	}
	value, err := rd.decode(e)
	if err != nil && !e.Null {
		r.miss.reason = missCorrupt
		return false
	}
	if log := found.shared.Rows.Since(e.Logged); log != "" && !e.Null && rd.source.namedIn(log, value) {
		r.miss = miss{missInvalidated, rd.source.column.table()}
		return false
	}
	if r.entry, r.layer = e, FromStore; e.Null {
		r.layer = FromNullMarker
	}
	if r.answer(value, err); r.lifetime.Due(e, r.hot, now) {
		r.dueAt = e.RefreshAt
	} else {
		rd.keepNear(who, r, e)
	}
	if rd.cache.history.Note(r.names.entryKey, e); rd.source.kind == ofScope {
		rd.cache.scopes.quota.Touch(r.names.entryKey)
	}
	if !who.warming {
		rd.counts.countHit(e, now)
	}
	return true
}
