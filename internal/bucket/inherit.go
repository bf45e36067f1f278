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

// This file reads the usage that release 399d22c has stored. That release had no records: it gave plans and
// overrides a bucket for each limit. So a record that lacks one of a request's limits inherits the usage in those
// buckets.
//
// Spec.Inherited lists the limits of such overrides. The limits of a key's plan are listed in the Redis key
// "plan:<digest>", which outlives the plan's buckets. While that Redis key exists, spend.lua answers needsInherited
// for a record that lacks a limit.

var (
	// storedPlanSyntax matches format 1: the version, the time at which the plan ends, and its limits with commas
	// between them.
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

// withInherited reads the buckets that a key's record may inherit from. It returns a copy of the quota, for one
// request, that passes their usage to spend.lua.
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
	copied := *q
	last := len(q.parts) - 1 // the key's own record
	record := *q.parts[last]
	record.inRedis = sync.OnceValue(func() string { return q.describePart(&record, inherited) })
	copied.parts = append(slices.Clone(q.parts[:last]), &record)
	return &copied, nil
}
