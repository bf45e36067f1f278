package invalidate

import (
	"encoding/json"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/depend"
)

const (
	changeSetFormat = 1
	// maxEncoded is the size past which a change set is stored without its keys.
	maxEncoded = 1 << 20
)

// storedSet is a ChangeSet as it is written down in Redis and in the journal.
type storedSet struct {
	Format  int                     `json:"format"`
	Near    bool                    `json:"near,omitempty"`
	Scopes  map[string]*scopeChange `json:"scopes,omitempty"`
	Rows    depend.Changes          `json:"rows,omitzero"`
	Written map[string]keySet       `json:"written,omitempty"`
	Catalog []cluster.Item          `json:"catalog,omitempty"` // of the written tables
}

// Encode returns the set as text, for Decode in any process.
func (s *ChangeSet) Encode() string {
	text := s.encode()
	if len(text) > maxEncoded {
		return s.withoutKeys().encode()
	}
	return text
}

func (s *ChangeSet) encode() string {
	stored := storedSet{Format: changeSetFormat, Near: s.near, Scopes: s.scopes, Rows: s.rows, Written: s.written}
	for _, name := range s.tablesIn(s.catalog) {
		stored.Catalog = append(stored.Catalog, s.catalog.Table(name).Items()...)
	}
	text, _ := json.Marshal(stored) // strings, numbers and booleans always encode
	return string(text)
}

// withoutKeys returns a set that covers this one, and that lists no key and no row.
func (s *ChangeSet) withoutKeys() *ChangeSet {
	wide := &ChangeSet{near: s.near, footprint: s.footprint}
	for name, change := range s.scopes {
		wide.scope(name).Changed.all, wide.scope(name).Added.all = !change.Changed.IsZero(), !change.Added.IsZero()
	}
	for version := range s.rows.All() {
		wide.rows.AddWhole(version)
	}
	return wide
}

// Decode undoes Encode. Text that it cannot read, such as a later release's, stands for any change.
func Decode(text string) *ChangeSet {
	var stored storedSet
	if json.Unmarshal([]byte(text), &stored) != nil || stored.Format != changeSetFormat {
		stored = storedSet{Written: map[string]keySet{cluster.AnyTable: everyKey}}
	}
	s := &ChangeSet{near: stored.Near, rows: stored.Rows, footprint: footprint{cluster.NewCatalog(stored.Catalog), stored.Written}}
	for name, change := range stored.Scopes {
		if change != nil {
			*s.scope(name) = *change
		}
	}
	return s
}
