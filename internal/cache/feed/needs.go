package feed

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// needsPerCall keeps each call short, so that requests do not wait behind it.
const needsPerCall = 100

var needCodec = codec.Must[depend.Need]()

func fieldsOf(needs []depend.Need, value string) (fields []field) {
	for _, need := range needs {
		name, _ := needCodec.Append([]byte(needField), &need) // it has no pointers
		fields = append(fields, field{string(name), value})
	}
	return fields
}

// Declare adds needs to every member's catalog, or keeps them there.
func (f *Feed) Declare(needs []depend.Need) error {
	for part := range slices.Chunk(needs, needsPerCall) {
		if _, err := f.publish(invalidate.InBackground, []Event{Declare{Needs: part}}, fieldsOf(part, firstID)...); err != nil {
			return err
		}
	}
	if len(needs) > 0 {
		f.CatchUp() // or they would be declared again
	}
	return nil
}

// Retire takes needs out of the catalog, and ends the entries and filters that rely on them.
func (f *Feed) Retire(needs []depend.Need) error {
	for part := range slices.Chunk(needs, needsPerCall) {
		var ended invalidate.Report
		for _, need := range part {
			ended.Changes = append(ended.Changes, need.Retirement())
			if need.Role == depend.AnnounceKeys {
				ended.Keys = append(ended.Keys, invalidate.NewKeys{Filter: invalidate.FilterOf(need.Table, need.Column), Unknown: true})
			}
		}
		events := append([]Event{Retire{Needs: part}}, endEvents(f.NewName(), ended)...)
		if _, err := f.publish(invalidate.InBackground, events, fieldsOf(part, "")...); err != nil {
			return err
		}
	}
	return nil
}

// ReadNeeds implements fleet.Duties. It does not wait for the follower, and so cannot order what it finds with the feed.
func (f *Feed) ReadNeeds() error {
	s, err := f.readState()
	f.cfg.Needs.Declared(0, slices.Collect(maps.Keys(s.needs))...)
	return err
}

// Heard implements fleet.Duties.
func (f *Feed) Heard() depend.Position { return f.view.Load().Position() }
