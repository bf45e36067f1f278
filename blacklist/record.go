package blacklist

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// A record is the latest word on one subject or one imported list. Of two
// records the higher version wins, wherever they meet. That makes it safe for
// any instance to write back what it knows after Redis has lost data.
//
// Stored, it reads "<format> <version> <kind> <until> <text>".
type record struct {
	// version is the time of an operator's action in Unix milliseconds. An
	// automatic ban takes its predecessor's plus one, so that it can never
	// outrank a manual ban that its instance had not heard of.
	version int64
	kind    kind
	until   int64  // Unix milliseconds; 0 is never
	text    string // the reason, or for a list "<id> <chunks>"
}

type kind string

const (
	manual    kind = "manual"
	automatic kind = "auto"
	lifted    kind = "lifted"
	imported  kind = "list"

	recordFormat = "1"
	listField    = "list:" // followed by the source's name
	epochField   = "epoch"

	// liftMemory is how long a lift outranks the ban in the mirror of an
	// instance that was cut off, or in an older Redis snapshot.
	liftMemory = 7 * 24 * time.Hour
)

func (r record) String() string {
	return fmt.Sprintf("%s %d %s %d %s", recordFormat, r.version, r.kind, r.until, r.text)
}

func parseRecord(stored string) (r record, ok bool) {
	parts := strings.SplitN(stored, " ", 5)
	if len(parts) != 5 || parts[0] != recordFormat {
		return r, false
	}
	version, versionErr := strconv.ParseInt(parts[1], 10, 64)
	until, untilErr := strconv.ParseInt(parts[3], 10, 64)
	return record{version: version, kind: kind(parts[2]), until: until, text: parts[4]}, versionErr == nil && untilErr == nil
}

func (r record) expired() bool { return r.until != 0 && r.until <= time.Now().UnixMilli() }

func (r record) bans() bool { return (r.kind == manual || r.kind == automatic) && !r.expired() }

// masks reports whether r lifts its subject's entry in a list imported before it.
func (r record) masks(l list) bool { return r.kind == lifted && r.version > l.record.version }

// after gives r a version that is the present time and beats previous.
func (r record) after(previous record) record {
	r.version = max(r.version, time.Now().UnixMilli(), previous.version+1)
	return r
}

func (r record) ban(s Subject) Ban {
	b := Ban{Subject: s, Reason: r.text, Automatic: r.kind == automatic}
	if r.until != 0 {
		b.Until = time.UnixMilli(r.until)
	}
	return b
}
