package override

import (
	"slices"
	"time"

	"github.com/ginshield/ginshield/ratelimit"
)

// Entry is one override.
type Entry struct {
	Rule string `json:"rule"`
	// Caller is "" for all the rule's callers.
	Caller string            `json:"caller,omitempty"`
	Limits []ratelimit.Limit `json:"limits,omitempty"`
	Since  time.Time         `json:"since"`

	// Release 399d22c kept the usage under an override in a bucket for each limit. Past names the limits whose
	// buckets may still hold some. An entry that has been removed stays, without Limits, for as long as there are any.
	Past []Past `json:"past,omitempty"`
	// InRecords is false for an entry as that release stores it, whose Limits belong in Past too.
	InRecords bool `json:"in_records,omitempty"`
}

// Past is a limit whose buckets are no longer spent.
type Past struct {
	Limit ratelimit.Limit `json:"limit"`
	Ended time.Time       `json:"ended"`
}

// isOver is true once an empty bucket has refilled, after the last instance has heard of the end.
func (p Past) isOver() bool {
	refill := float64(p.Limit.Period) * float64(max(p.Limit.Burst, p.Limit.Rate)) / float64(p.Limit.Rate)
	return float64(time.Since(p.Ended)-time.Second) >= refill
}

// InForce reports false for an entry that has been removed.
func (e Entry) InForce() bool { return len(e.Limits) > 0 }

func (e Entry) past() []Past { return slices.DeleteFunc(slices.Clone(e.Past), Past.isOver) }

// migrate brings an entry of release 399d22c up to date, and reports whether it was one.
func (e *Entry) migrate() bool {
	if e.InRecords {
		return false
	}
	for _, limit := range e.Limits {
		e.Past = append(e.Past, Past{Limit: limit, Ended: time.Now()})
	}
	e.InRecords = true
	return true
}

// Callers is the overrides of one rule, by Entry.Caller.
type Callers map[string]Entry

// Apply returns the override of a caller's own limits, or nil. It also returns the limits of its Past.
func (c Callers) Apply(caller string) (override, inherited []ratelimit.Limit) {
	for _, e := range []Entry{c[""], c[caller]} { // in rising rank
		if e.InForce() {
			override = e.Limits
		}
		for _, p := range e.Past {
			if !p.isOver() {
				inherited = append(inherited, p.Limit)
			}
		}
	}
	return override, inherited
}
