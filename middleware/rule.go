package middleware

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// Rule says who is limited and how. Name and one of Limits and LimitsFor are required.
type Rule struct {
	// Name tells the rule's buckets from others, and labels its metrics. Rules
	// with the same name and limit share buckets.
	Name string

	// Limits all apply, shortest period first, so a refused burst does not
	// spend a daily quota.
	Limits []ratelimit.Limit

	// LimitsFor chooses the limits for each request, for plans. None means unlimited.
	LimitsFor func(*gin.Context) []ratelimit.Limit

	// By says who owns a bucket. Default: ByIP.
	By By

	// Key names the bucket under ByKey. Under ByIP and ByUser it gives each
	// caller a bucket for each key, such as c.FullPath(). Keys reach Redis only
	// as digests, and never logs or metrics. Default: none.
	Key func(*gin.Context) string

	// Cost returns the request's price in tokens; 0 is free. Default: 1.
	Cost func(*gin.Context) int

	// Skip exempts a request from the rule. Default: none.
	Skip func(*gin.Context) bool

	// Shadow counts and logs what the rule would refuse, but refuses nothing,
	// sets no header and earns no strike. Default: false.
	Shadow bool
}

// By says who owns a rule's buckets.
type By int

const (
	// ByIP gives each address, or IPv6 network, a bucket.
	ByIP By = iota
	// ByUser gives each user a bucket, and refuses banned users. Anonymous
	// requests are limited by address.
	ByUser
	// ByKey gives each result of Rule.Key a bucket; a constant makes a global
	// limit. An empty key is limited by address. Its refusals earn no strikes,
	// since another caller may have emptied the bucket.
	ByKey
)

var validRuleName = regexp.MustCompile(`^[\w.:/-]{1,64}$`)

func (g *Guard) checkRule(r Rule) error {
	switch {
	case !validRuleName.MatchString(r.Name):
		return errors.New("the name must be 1 to 64 letters, digits and _.:/-")
	case (len(r.Limits) == 0) == (r.LimitsFor == nil):
		return errors.New("set one of Limits and LimitsFor")
	case r.By < ByIP || r.By > ByKey:
		return fmt.Errorf("field By is %d: want ByIP, ByUser or ByKey", r.By)
	case r.By == ByUser && g.user == nil:
		return errors.New("a limit by user needs Options.User")
	case r.By == ByKey && r.Key == nil:
		return errors.New("a limit ByKey needs Key")
	}
	for _, limit := range r.Limits {
		if err := limit.Validate(); err != nil {
			return err
		}
	}
	return nil
}

// maxKnownLimits bounds the limits that a rule remembers for resets.
const maxKnownLimits = 64

// ruleState is shared by the rules of one name.
type ruleState struct {
	name                       string
	allowed, refused, shadowed atomic.Int64
	shadowLogged               atomic.Int64 // Unix seconds

	mu     sync.RWMutex // guards limits
	limits map[ratelimit.Limit]bool
}

func (g *Guard) register(r Rule) *ruleState {
	if err := g.checkRule(r); err != nil {
		panic(fmt.Sprintf("middleware: rule %q: %v", r.Name, err))
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	state := g.rules[r.Name]
	if state == nil {
		state = &ruleState{name: r.Name, limits: map[ratelimit.Limit]bool{}}
		g.rules[r.Name] = state
	}
	return state
}

func (g *Guard) ruleStates() map[string]*ruleState {
	g.mu.Lock()
	defer g.mu.Unlock()
	return maps.Clone(g.rules)
}

// adopt remembers limits, and returns them in the order in which they are checked.
func (s *ruleState) adopt(limits []ratelimit.Limit) []ratelimit.Limit {
	s.mu.RLock()
	news := len(s.limits) < maxKnownLimits && slices.ContainsFunc(limits, func(l ratelimit.Limit) bool { return !s.limits[l] })
	s.mu.RUnlock()
	if news {
		s.mu.Lock()
		for _, limit := range limits {
			if limit.Validate() == nil {
				s.limits[limit] = true
			}
		}
		s.mu.Unlock()
	}
	if len(limits) < 2 {
		return limits
	}
	return slices.Compact(slices.SortedFunc(slices.Values(limits), func(a, b ratelimit.Limit) int {
		return cmp.Or(cmp.Compare(a.Period, b.Period), cmp.Compare(a.Rate, b.Rate))
	}))
}

func (s *ruleState) knownLimits() []ratelimit.Limit {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Keys(s.limits))
}
