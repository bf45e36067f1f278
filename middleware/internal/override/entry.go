package override

import (
	"slices"
	"time"

	"github.com/ginshield/ginshield/ratelimit"
)

// Entry is one override.
type Entry struct {
	Rule string `json:"rule"`
	// Caller names the subject or the key's digest that the override is for. It is "" for all the rule's callers.
	Caller string            `json:"caller,omitempty"`
	Limits []ratelimit.Limit `json:"limits,omitempty"`
	Since  time.Time         `json:"since"`

	// Past lists the limits whose buckets may still hold usage that release 399d22c stored. That release kept the
	// usage under an override in a bucket for each limit. An entry that has been removed stays, without Limits,
	// until its Past is over.
	Past []Past `json:"past,omitempty"`
	// InRecords is false for an entry as release 399d22c stores it, whose Limits belong in Past too.
	InRecords bool `json:"in_records,omitempty"`
}

// Past is a limit whose buckets are no longer spent.
type Past struct {
	Limit ratelimit.Limit `json:"limit"`
	Ended time.Time       `json:"ended"`
}

// isOver reports whether the limit's buckets are all full again: every instance has had a second to hear that the
// limit has ended, and an empty bucket has had the time to refill since.
func (p Past) isOver() bool {
	refill := float64(p.Limit.Period) * float64(max(p.Limit.Burst, p.Limit.Rate)) / float64(p.Limit.Rate)
	return float64(time.Since(p.Ended)-time.Second) >= refill
}

// InForce reports whether the override applies. An entry that has been removed does not.
func (e Entry) InForce() bool { return len(e.Limits) > 0 }

// past returns the part of Past that is not over yet.
func (e Entry) past() []Past { return slices.DeleteFunc(slices.Clone(e.Past), Past.isOver) }

// migrate converts an entry that release 399d22c stored, and reports whether the entry needed that.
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

// Apply returns the limits that replace a caller's own, or nil if no override applies. It also returns the limits
// whose buckets the caller's record may inherit usage from; see Entry.Past.
func (c Callers) Apply(caller string) (override, inherited []ratelimit.Limit) {
	for _, e := range []Entry{c[""], c[caller]} { // the caller's own entry comes last, and so wins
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
