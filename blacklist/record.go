package blacklist

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// A record is the latest decision about one subject or one imported list: a
// ban, or a tombstone that says the ban was lifted. Wherever two records of a
// subject meet, in a mirror or in Redis, replaces picks the same one. That makes
// it safe for any instance to write back what it knows after Redis has lost data.
//
// Stored, it reads "<format> <version> <kind> <until> <text>".
type record struct {
	// version is the time of an operator's action in Unix milliseconds. An automatic ban takes the
	// version of the subject's previous record plus one, so that it can never outrank a manual ban
	// that its instance had not heard of.
	version int64
	kind    kind
	until   int64  // Unix milliseconds; 0 is never
	text    string // a ban's reason, a list's "<id> <number of chunks>", or a fetchState in JSON
}

// kind says what a record stands for. Its values are part of the stored format.
type kind string

const (
	manual    kind = "manual"
	automatic kind = "auto"
	tombstone kind = "lifted"
	imported  kind = "list"
	fetched   kind = "fetch" // the state of a subscriber

	recordFormat = "1"
	listField    = "list:"   // followed by the source's name
	exemptField  = "exempt:" // followed by the subject; see record.exempts
	fetchField   = "fetch:"  // followed by "<source>:<digest of the origin>"
	epochField   = "epoch"

	// tombstoneTTL is how long a tombstone is kept. For that long the lifted ban cannot come back
	// from the mirror of an instance that was cut off, or from an older Redis snapshot.
	tombstoneTTL = 7 * 24 * time.Hour
)

// String returns the record's stored form.
func (r record) String() string {
	return fmt.Sprintf("%s %d %s %d %s", recordFormat, r.version, r.kind, r.until, r.text)
}

// parseRecord reads a record's stored form. It reports false if that is damaged or of an unknown format.
func parseRecord(stored string) (r record, ok bool) {
	parts := strings.SplitN(stored, " ", 5)
	if len(parts) != 5 || parts[0] != recordFormat {
		return r, false
	}
	version, versionErr := strconv.ParseInt(parts[1], 10, 64)
	until, untilErr := strconv.ParseInt(parts[3], 10, 64)
	r = record{version: version, kind: kind(parts[2]), until: until, text: parts[4]}
	return r, versionErr == nil && untilErr == nil
}

func (r record) expired() bool { return r.until != 0 && r.until <= time.Now().UnixMilli() }

// bans reports whether r is a manual or automatic ban that is in force.
func (r record) bans() bool { return (r.kind == manual || r.kind == automatic) && !r.expired() }

// replaces reports whether r takes the place of current. saveScript has the
// same rule in Lua.
//
// The higher version wins, except in two cases that keep a ban from being lost.
// An expired record gives way to any other. And an expired record never replaces
// an automatic ban in force, whose version is a count and not a time:
//
//  1. A ban of version 5 expires. The mirror drops it, and Redis still has it.
//  2. Redis goes down, and the subject earns a new ban, of version 1.
//  3. Redis is back, and offers version 5.
//
// Of two records with the same version, the one that lasts longer wins. If they also
// end together, a ban wins over a tombstone.
func (r record) replaces(current record) bool {
	switch {
	case r == current:
		return false
	case current.kind == "" || current.expired():
		return true
	case r.expired() && current.kind == automatic:
		return false
	case r.version != current.version:
		return r.version > current.version
	case r.until != current.until:
		return r.outlasts(current)
	}
	return current.kind == tombstone && r.kind != tombstone
}

func (r record) outlasts(other record) bool {
	return other.until != 0 && (r.until == 0 || r.until > other.until)
}

// exempts reports whether r takes its subject off the imported lists for as
// long as those imports stand. A later ban replaces the subject's record, and
// must not put it back on the lists when it ends. So such a tombstone is kept a
// second time, as an exemption, under a field of its own.
func (r record) exempts() bool { return r.kind == tombstone && r.until == 0 }

// masks reports whether r is an unban that came after l was imported, and so hides its subject's entry in l.
func (r record) masks(l list) bool {
	return r.kind == tombstone && r.version > l.record.importedAt()
}

// importedAt returns when the list of this record was imported, in Unix milliseconds. That is the
// record's version, unless the list's id ends in "@<time>"; see offerSet.
func (r record) importedAt() int64 {
	id, _, _ := strings.Cut(r.text, " ")
	if _, at, ok := strings.Cut(id, "@"); ok {
		ms, _ := strconv.ParseInt(at, 10, 64) // a damaged time reads as 0, so every unban masks the list
		return ms
	}
	return r.version
}

// stampedAfter returns r with a version that is at least the present time, and higher than that of previous.
func (r record) stampedAfter(previous record) record {
	r.version = max(r.version, time.Now().UnixMilli(), previous.version+1)
	return r
}

// ban returns r as the public Ban of s.
func (r record) ban(s Subject) Ban {
	b := Ban{Subject: s, Reason: r.text, Automatic: r.kind == automatic}
	if r.until != 0 {
		b.Until = time.UnixMilli(r.until)
	}
	return b
}
