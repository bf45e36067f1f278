package blacklist

import (
	"cmp"
	"slices"
	"time"
)

// SourceStatus describes one imported list.
type SourceStatus struct {
	Source   string   `json:"source"`
	Entries  int      `json:"entries"`
	Warnings []string `json:"warnings,omitempty"` // as in ImportReport

	// Subscribed is true if a Subscription keeps the list up to date. The fields below describe its
	// fetches, whichever instance made them.
	Subscribed bool      `json:"subscribed"`
	FetchedAt  time.Time `json:"fetched_at,omitzero"` // the last success, whether or not the list had changed
	Failures   int       `json:"failures,omitempty"`  // failed fetches since FetchedAt
	Error      string    `json:"error,omitempty"`     // why the last of them failed
}

// Sources returns the imported lists and the subscriptions, sorted by source.
func (b *Blacklist) Sources() []SourceStatus {
	all := []SourceStatus{}
	for _, l := range b.mirror.allLists() {
		if l.set.Len() > 0 {
			all = append(all, SourceStatus{Source: l.source, Entries: l.set.Len(), Warnings: b.warningsAbout(l.set)})
		}
	}
	for _, s := range b.subscribers {
		i, found := slices.BinarySearchFunc(all, s.Source, func(status SourceStatus, source string) int {
			return cmp.Compare(status.Source, source)
		})
		if !found {
			all = slices.Insert(all, i, SourceStatus{Source: s.Source})
		}
		_, state := s.current()
		all[i].Subscribed = true
		all[i].FetchedAt = state.FetchedAt
		all[i].Failures = state.Failures
		all[i].Error = state.Error
	}
	return all
}
