package feed

import (
	"maps"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// needsPerCall keeps each call short, so that requests do not wait behind it.
const needsPerCall = 100

var needCodec = codec.Must[depend.Need]()

// Declare adds needs to every member's catalog, or keeps them there.
func (f *Feed) Declare(needs []depend.Need) error {
	return f.publishNeeds(needs, firstID, func(part []depend.Need) []Event { return []Event{Declare{Needs: part}} })
}

// Retire takes needs out of the catalog, and invalidates the entries and filters that rely on them.
func (f *Feed) Retire(needs []depend.Need) error {
	return f.publishNeeds(needs, "", func(part []depend.Need) []Event {
		var ended invalidate.Report
		for _, need := range part {
			ended.Changes = append(ended.Changes, need.Retirement())
			if need.Role == depend.AnnounceKeys {
				filter := invalidate.FilterOf(need.Table, need.Column)
				ended.Keys = append(ended.Keys, invalidate.NewKeys{Filter: filter, Unknown: true})
			}
		}
		return append([]Event{Retire{Needs: part}}, endEvents(f.NewName(), ended)...)
	})
}

// publishNeeds publishes the events that eventsOf makes of the needs, a part at a time. It also sets each need's
// field in the state to value.
func (f *Feed) publishNeeds(needs []depend.Need, value string, eventsOf func([]depend.Need) []Event) error {
	for part := range slices.Chunk(needs, needsPerCall) {
		var fields []field
		for _, need := range part {
			name, _ := needCodec.Append([]byte(needField), &need) // only a cyclic value fails
			fields = append(fields, field{string(name), value})
		}
		if _, err := f.publish(invalidate.InBackground, eventsOf(part), fields...); err != nil {
			return err
		}
	}
	if len(needs) > 0 {
		f.CatchUp() // until this instance has applied the events, it would find the needs due again
	}
	return nil
}

// ReadNeeds implements fleet.Duties. It does not wait for the follower, so it cannot order the needs that it finds
// with the feed's events, and declares them at an unknown position.
func (f *Feed) ReadNeeds() error {
	s, err := f.readState()
	f.cfg.Needs.Declared(0, slices.Collect(maps.Keys(s.needs))...)
	return err
}

// Heard implements fleet.Duties.
func (f *Feed) Heard() (upTo fleet.Progress, cutoff time.Time) {
	log := f.view.Load().Start(nil)
	upTo = fleet.Progress{Incarnation: log.Incarnation, Position: log.Position}
	return upTo, f.follower.AsOf().Add(-Lease)
}
