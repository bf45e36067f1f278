package feed

import (
	"slices"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// EndOrphans ends the intents that have been open for longer than fleet.Timeout, and that their writer will never
// end: the writer is not among the members, or it is this instance and no longer knows of them. Everything that
// such an intent names counts as changed.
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
	if err != nil {
		return err
	}
	if !f.CatchUp() { // another instance may have ended some of the orphans
		return nil
	}
	open := f.oldIntents()
	orphans = slices.DeleteFunc(orphans, func(intent string) bool { return !slices.Contains(open, intent) })
	lacksRecord := func(intent string) bool { return s.intents[intent].Changes == nil }
	if slices.ContainsFunc(orphans, lacksRecord) { // Redis has lost the record, and with it the intent's filter keys
		if err := f.Reset(); err != nil {
			return err
		}
	}
	for _, orphan := range orphans {
		// The whole record is published again. A log that starts after the intent's Begin, and reads the state
		// after the record is deleted, learns of the change only from these events.
		events := endEvents(orphan, s.intents[orphan])
		if _, err := f.publish(invalidate.InBackground, events, field{name: intentField + orphan}); err != nil {
			return err
		}
	}
	return nil
}

func (f *Feed) oldIntents() []string {
	return f.view.Load().OpenedBefore(time.Now().Add(-fleet.Timeout))
}
