package bucket

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/ginshield/ginshield/internal/duration"
	"github.com/ginshield/ginshield/internal/keytext"
)

// This file opens what release 399d22c has stored. That had no records: it gave plans and overrides a
// bucket for each limit. So a record that lacks one of a request's limits inherits from those buckets.
//
// Spec.Inherited names those of overrides. Those of a key's plan are named under the key "plan:<digest>",
// which outlives them, and which spend.lua reports while it is there.

var (
	// storedPlanSyntax is format 1: the time of its end, and the limits with commas between them.
	storedPlanSyntax  = regexp.MustCompile(`^1 \d+ (.+)$`)
	storedLimitSyntax = regexp.MustCompile(`^([1-9]\d*)/(\S+)(?: burst (\d+))?$`)
)

// storedPlan returns the limits under a key's "plan:<digest>", or none.
func (sb *sharedBuckets) storedPlan(key Key) (limits []Limit, err error) {
	name := sb.keys.anchor(nil, keytext.Digest(key.Text))
	text, err := sb.get(name, name)
	plan := storedPlanSyntax.FindStringSubmatch(text)
	if plan == nil {
		return nil, err
	}
	for text := range strings.SplitSeq(plan[1], ",") {
		fields := storedLimitSyntax.FindStringSubmatch(text)
		if fields == nil {
			continue
		}
		rate, _ := strconv.Atoi(fields[1])
		burst, _ := strconv.Atoi(fields[3]) // 0 if there is none
		if period, ok := duration.Parse(fields[2]); ok && period > 0 {
			limits = append(limits, Limit{Rate: rate, Period: period, Burst: burst})
		}
	}
	return limits, nil
}

// withInherited returns a copy of a quota for one request, which brings the record what it may inherit.
func (sb *sharedBuckets) withInherited(q *Quota, key Key) (*Quota, error) {
	plan, err := sb.storedPlan(key)
	if err != nil {
		return nil, err
	}
	buckets := q.store.Quota(Spec{Limits: slices.Concat(q.spec.Limits, q.spec.Inherited, plan)})
	toFull, err := sb.adjust(buckets, key, action{verb: add})
	if err != nil {
		return nil, err
	}
	inherited := map[string]int64{}
	for i, s := range buckets.shared {
		inherited[entryName(s)] = toFull[i]
	}
	copied, last := *q, len(q.parts)-1
	record := *q.parts[last]
	record.inRedis = sync.OnceValue(func() string { return q.describePart(&record, inherited) })
	copied.parts = append(slices.Clone(q.parts[:last]), &record)
	return &copied, nil
}
