package depend

import (
	"encoding/json"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// maxSubjects is the most that one transaction lists of one table, counted as
// sets of rows times their aspects. Past it, the whole table has changed.
const maxSubjects = 100_000

// Change says that some aspects of some sets of rows have changed.
type Change struct {
	Aspects []Aspect
	Rows    []Rows
}

// Whole returns the change of everything under a version key.
func Whole(version string) Change { return Change{AddingOrRemoving(), []Rows{Version(version)}} }

func (c Change) subjects() iter.Seq[subject] {
	return func(yield func(subject) bool) {
		for _, rows := range c.Rows {
			for _, aspect := range c.Aspects {
				if !yield(subjectOf(rows, aspect)) {
					return
				}
			}
		}
	}
}

// Words returns the change as it is sent on the feed: one word for the aspects, and one for each set of rows.
func (c Change) Words() (aspects string, rows []string) {
	return strings.Join(formatHashes(c.Aspects), ","), formatHashes(c.Rows)
}

// ParseChange undoes Words.
func ParseChange(aspects string, rows []string) Change {
	return Change{parseHashes[Aspect](strings.Split(aspects, ",")), parseHashes[Rows](rows)}
}

func formatHashes[H ~uint64](hashes []H) []string {
	words := make([]string, len(hashes))
	for i, h := range hashes {
		words[i] = strconv.FormatUint(uint64(h), 36)
	}
	return words
}

func parseHashes[H ~uint64](words []string) []H {
	hashes := make([]H, len(words))
	for i, word := range words {
		h, _ := strconv.ParseUint(word, 36, 64) // any other word names nothing that a query depends on
		hashes[i] = H(h)
	}
	return hashes
}

// Changes collects a transaction's changes, in bounded memory. The zero Changes
// is empty. It is not safe for concurrent use.
type Changes struct {
	tables map[string]*tableChanges // by the name of the table's version key
}

type tableChanges struct {
	whole     bool
	subjects  int
	byAspects map[string]*rowsChanged
}

type rowsChanged struct {
	aspects []Aspect
	rows    map[Rows]bool
}

func (cs *Changes) table(version string) *tableChanges {
	if cs.tables == nil {
		cs.tables = map[string]*tableChanges{}
	}
	if cs.tables[version] == nil {
		cs.tables[version] = &tableChanges{byAspects: map[string]*rowsChanged{}}
	}
	return cs.tables[version]
}

// Add records a change to the table that has this version key.
func (cs *Changes) Add(version string, c Change) {
	if len(c.Rows) == 0 || cs.table(version).whole {
		return
	}
	t := cs.table(version)
	name, _ := Change{Aspects: c.Aspects}.Words()
	if t.byAspects[name] == nil {
		t.byAspects[name] = &rowsChanged{c.Aspects, map[Rows]bool{}}
	}
	listed := t.byAspects[name].rows
	before := len(listed)
	for _, rows := range c.Rows {
		listed[rows] = true
	}
	if t.subjects += (len(listed) - before) * len(c.Aspects); t.subjects > maxSubjects {
		cs.AddWhole(version)
	}
}

// AddWhole records that anything under a version key may have changed.
func (cs *Changes) AddWhole(version string) { *cs.table(version) = tableChanges{whole: true} }

// Merge adds other to cs.
func (cs *Changes) Merge(other *Changes) {
	for version, c := range other.All() {
		if other.tables[version].whole {
			cs.AddWhole(version)
		} else {
			cs.Add(version, c)
		}
	}
}

// Empty reports whether nothing was recorded.
func (cs *Changes) Empty() bool { return len(cs.tables) == 0 }

// Versions yields the version keys of the tables that have changes.
func (cs *Changes) Versions() iter.Seq[string] { return maps.Keys(cs.tables) }

// All yields each change, with the version key of its table.
func (cs *Changes) All() iter.Seq2[string, Change] {
	return func(yield func(string, Change) bool) {
		for version, t := range cs.tables {
			if t.whole && !yield(version, Whole(version)) {
				return
			}
			for _, changed := range t.byAspects {
				if !yield(version, Change{changed.aspects, slices.Collect(maps.Keys(changed.rows))}) {
					return
				}
			}
		}
	}
}

// storedChanges has the Words of each change: by version key, then by aspects.
type storedChanges map[string]map[string][]string

// MarshalJSON implements json.Marshaler.
func (cs Changes) MarshalJSON() ([]byte, error) {
	stored := storedChanges{}
	for version, c := range cs.All() {
		if stored[version] == nil {
			stored[version] = map[string][]string{}
		}
		aspects, rows := c.Words()
		stored[version][aspects] = rows
	}
	return json.Marshal(stored)
}

// UnmarshalJSON implements json.Unmarshaler.
func (cs *Changes) UnmarshalJSON(data []byte) error {
	var stored storedChanges
	err := json.Unmarshal(data, &stored)
	for version, changes := range stored {
		for aspects, rows := range changes {
			cs.Add(version, ParseChange(aspects, rows))
		}
	}
	return err
}
