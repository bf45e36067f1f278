package feed

import (
	"slices"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// EndOrphans ends the intents that have been open for long, and that nobody else will: their writer is
// gone, or is this instance and knows nothing of them. All that they name counts as changed.
func (f *Feed) EndOrphans(members []string, isOwnAndOpen func(intent string) bool) error {
	orphans := slices.DeleteFunc(f.oldIntents(), func(intent string) bool {
		writer, _, _ := strings.Cut(intent, "/")
		if writer == f.member {
			return isOwnAndOpen(intent)
		}
		return slices.Contains(members, writer)
	})
	if len(orphans) == 0 {
		return nil
	}
	s, err := f.readState()
	if err != nil || !f.CatchUp() { // another instance may have ended some
		return err
	}
	open := f.oldIntents()
	orphans = slices.DeleteFunc(orphans, func(intent string) bool { return !slices.Contains(open, intent) })
	if slices.ContainsFunc(orphans, func(intent string) bool { return s.intents[intent].Changes == nil }) {
		err = f.Reset() // Redis has lost its keys
	}
	for i := 0; err == nil && i < len(orphans); i++ {
		// A log that begins after the intent has, and reads the state after this, knows of it only from here.
		events := endEvents(orphans[i], s.intents[orphans[i]])
		_, err = f.publish(invalidate.InBackground, events, field{name: intentField + orphans[i]})
	}
	return err
}

func (f *Feed) oldIntents() []string { return f.view.Load().OpenSince(time.Now().Add(-fleet.Timeout)) }
