package cacheaside

import (
	"cmp"
	"errors"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// noTable stands in LookupStats.InvalidatedBy for Invalidate, a purge or a flush.
const noTable = "*"

// miss is why the store has not answered a key. The zero miss says that it was not asked, or not believed.
type miss struct {
	reason missReason
	table  string // that has invalidated it
}

type missReason int

const (
	missUnavailable missReason = iota
	missFirst
	missExpired
	missEvicted
	missCorrupt
	missInvalidated
	missReasons // their number
)

// missOf explains an error of entry.Open.
func (rd *reader[V, K]) missOf(r *keyRead[V, K], found stored, e entry.Entry, err error) miss {
	switch {
	case errors.Is(err, entry.ErrInvalidated):
		return miss{missInvalidated, rd.source.tableBehind(invalidate.FirstChanged(e.Snapshot, found.versions))}
	case errors.Is(err, entry.ErrExpired):
		return miss{reason: missExpired}
	case !errors.Is(err, entry.ErrMissing):
		return miss{reason: missCorrupt}
	}
	switch expiresAt, seen := rd.cache.history.ExpiresAt(r.names.entryKey); {
	case !seen:
		return miss{reason: missFirst}
	case found.now >= expiresAt:
		return miss{reason: missExpired}
	}
	return miss{reason: missEvicted}
}

// tableBehind returns the table whose writes delete one of sharedVersions, or after those a key's own version.
func (src *source[V, K]) tableBehind(place int) string {
	const firstQueried = 2 // after the epoch and the column
	switch {
	case !src.keyed() || place == 0:
		return noTable
	case place >= firstQueried && place-firstQueried < len(src.queried):
		return src.queried[place-firstQueried]
	}
	return src.column.table()
}

func missJudged(j depend.Judgement) miss {
	if j.Verdict == depend.Unknown && j.Table == "" {
		return miss{}
	}
	return miss{missInvalidated, cmp.Or(j.Table, noTable)}
}
