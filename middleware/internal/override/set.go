package override

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/ratelimit"
)

const (
	format = "1"
	// Max bounds the overrides in force, since they are stored and sent as one value.
	Max = 1000
)

// Set is all the overrides at one moment. It never changes.
type Set struct {
	revision int64   // 0 for the set that has never been stored
	entries  []Entry // the latest change comes last
	byRule   map[string]Callers
	migrated bool // the stored entries lack what Entry.migrate has added
}

func newSet(revision int64, entries []Entry) *Set {
	s := &Set{revision: revision, entries: entries, byRule: map[string]Callers{}}
	for _, e := range entries {
		if s.byRule[e.Rule] == nil {
			s.byRule[e.Rule] = Callers{}
		}
		s.byRule[e.Rule][e.Caller] = e
	}
	return s
}

// Of returns a rule's overrides, or nil if the rule has none. The caller must not change the result.
func (s *Set) Of(rule string) Callers { return s.byRule[rule] }

// InForce lists the overrides, without those that have been removed.
func (s *Set) InForce() []Entry {
	return slices.DeleteFunc(slices.Clone(s.entries), func(e Entry) bool { return !e.InForce() })
}

// with returns the next set, in which a caller has the given limits under a rule. No limits remove the override.
func (s *Set) with(rule, caller string, limits []ratelimit.Limit) *Set {
	e := Entry{Rule: rule, Caller: caller, Limits: slices.Clone(limits), Since: time.Now(), InRecords: true}
	e.Past = s.Of(rule)[caller].past()
	isReplaced := func(old Entry) bool { return old.Rule == rule && old.Caller == caller }
	others := slices.DeleteFunc(slices.Clone(s.entries), isReplaced)
	return s.next(append(others, e))
}

// next returns the set that follows s and holds entries. It drops removed entries whose Past is over.
func (s *Set) next(entries []Entry) *Set {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return !e.InForce() && len(e.past()) == 0 })
	// The revision follows the clock, so that the new set outranks the sets from before a loss of Redis's data.
	return newSet(max(s.revision+1, time.Now().UnixMicro()), entries)
}

// header is the first line of the stored form: the format's version, and the revision.
func (s *Set) header() string {
	if s.revision == 0 {
		return ""
	}
	return format + " " + strconv.FormatInt(s.revision, 10)
}

func (s *Set) encode() string {
	body, _ := json.Marshal(s.entries) // they hold nothing that can fail to encode
	return s.header() + "\n" + string(body)
}

// decode parses the stored form, and migrates the entries of release 399d22c. An empty text is the empty set.
func decode(stored string) (*Set, error) {
	if stored == "" {
		return newSet(0, nil), nil
	}
	header, body, _ := strings.Cut(stored, "\n")
	number, known := strings.CutPrefix(header, format+" ")
	revision, err := strconv.ParseInt(number, 10, 64)
	if !known || err != nil {
		return nil, fmt.Errorf("the overrides in Redis have an unknown format, %.20q", header)
	}
	var entries []Entry
	if err := json.Unmarshal([]byte(body), &entries); err != nil {
		return nil, fmt.Errorf("the overrides in Redis cannot be read: %w", err)
	}
	migrated := false
	for i := range entries {
		if entries[i].migrate() {
			migrated = true
		}
	}
	s := newSet(revision, entries)
	s.migrated = migrated
	return s, nil
}
