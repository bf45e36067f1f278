package invalidate

import (
	"encoding/json"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
)

const (
	changeSetFormat = 2
	// maxStored is the number of rows and keys past which a change set is stored as whole tables and unknown keys.
	maxStored = 50_000
)

// storedSet is a ChangeSet as the journal has it.
//
// Format 1 has the same Written field, and its other fields have other names. So it decodes as a set that was
// recorded against an empty catalog, which invalidates the tables that it wrote.
type storedSet struct {
	Format int `json:"format"`
	Report
	Written map[string]keySet `json:"written,omitempty"`
	Needs   []depend.Need     `json:"needs,omitempty"` // on the written tables
}

// Encode returns the set as text, for Decode in any process.
func (s *ChangeSet) Encode() string {
	stored := storedSet{Format: changeSetFormat, Report: s.Report().Bounded(), Written: s.written}
	for _, name := range s.tablesIn(s.catalog) {
		stored.Needs = append(stored.Needs, s.catalog.Table(name).Needs()...)
	}
	text, _ := json.Marshal(stored) // strings, numbers and booleans always encode
	return string(text)
}

// Bounded returns the report itself if it is small enough to store. Otherwise it returns a wider report, which has
// whole tables in place of rows, and unknown keys in place of keys.
func (r Report) Bounded() Report {
	size := 0
	for _, c := range r.Changes {
		size += len(c.Rows)
	}
	for _, added := range r.Keys {
		size += len(added.Keys)
	}
	if size <= maxStored {
		return r
	}
	var wide Report
	for _, c := range r.Changes {
		wide.Changes = append(wide.Changes, depend.Change{Table: c.Table, Whole: true})
	}
	for _, added := range r.Keys {
		wide.Keys = append(wide.Keys, NewKeys{Filter: added.Filter, Unknown: true})
	}
	return wide
}

// Decode undoes Encode. Text that it cannot read, such as a later release's, stands for any change.
func Decode(text string) *ChangeSet {
	var stored storedSet
	err := json.Unmarshal([]byte(text), &stored)
	if err != nil || stored.Format < 1 || stored.Format > changeSetFormat {
		stored = storedSet{Written: map[string]keySet{fleet.AnyTable: everyKey}}
	}
	catalog := new(fleet.Catalog).With(stored.Needs...)
	s := &ChangeSet{footprint: footprint{catalog: catalog, written: stored.Written}}
	s.add(stored.Report)
	return s
}
