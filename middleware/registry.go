package middleware

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/inflight"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/ratelimit"
)

// maxKnown bounds the limits, and the different rules, that are remembered under one name for the admin routes.
const maxKnown = 64

// ruleState is shared by the rules of one name.
type ruleState struct {
	name, strikeReason string
	problems           problems
	slots              inflight.Slots
	allowed, refused   metrics.Counter
	shadowed           atomic.Int64
	shadowLog          everyMinute

	mu        sync.RWMutex                // guards the fields below
	limits    map[ratelimit.Limit]methods // those that each was given to
	enforcers []*enforcer
}

func (g *Guard) register(r Rule) *enforcer {
	if err := g.checkRule(r); err != nil {
		panic(fmt.Sprintf("middleware: rule %q: %v", r.Name, err))
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	state := g.rules[r.Name]
	if state == nil {
		state = &ruleState{
			name: r.Name, strikeReason: "kept exceeding the limit " + r.Name,
			problems: problemsOf(r.Name), limits: map[ratelimit.Limit]methods{},
		}
		g.rules[r.Name] = state
	}
	r.Limits = state.adopt(r.Limits, noMethod)
	e := &enforcer{Rule: r, guard: g, state: state, strikes: g.autoBan && r.By != ByKey && !r.Shadow && !r.NoStrikes}
	state.add(e)
	return e
}

func (g *Guard) ruleStates() map[string]*ruleState {
	g.mu.Lock()
	defer g.mu.Unlock()
	return maps.Clone(g.rules)
}

func (s *ruleState) add(e *enforcer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	isAlike := func(known *enforcer) bool {
		return known.By == e.By && (known.Key == nil) == (e.Key == nil) &&
			slices.Equal(known.Limits, e.Limits) && (known.LimitsFor == nil) == (e.LimitsFor == nil)
	}
	if len(s.enforcers) < maxKnown && !slices.ContainsFunc(s.enforcers, isAlike) {
		s.enforcers = append(s.enforcers, e)
	}
}

func (s *ruleState) allEnforcers() []*enforcer {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.enforcers
}

func (s *ruleState) isBy(by By) bool {
	return slices.ContainsFunc(s.allEnforcers(), func(e *enforcer) bool { return e.By == by })
}

func (s *ruleState) hasPlans() bool {
	return slices.ContainsFunc(s.allEnforcers(), func(e *enforcer) bool { return e.LimitsFor != nil })
}

// methods is a set of HTTP methods. All uncommon ones count as one.
type methods uint8

// noMethod stands for what is not a request under the rule, such as a Peek.
const noMethod methods = 0

func methodOf(r *http.Request) methods {
	common := []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodHead}
	return 1 << (slices.Index(common, r.Method) + 1)
}

// adopt remembers limits, and returns them in the order in which they are asked.
func (s *ruleState) adopt(limits []ratelimit.Limit, method methods) []ratelimit.Limit {
	for _, limit := range limits {
		limit.Burst = cmp.Or(limit.Burst, limit.Rate)
		s.mu.RLock()
		met, known := s.limits[limit]
		news := known && met|method != met || !known && len(s.limits) < maxKnown
		s.mu.RUnlock()
		if news && limit.Validate() == nil {
			s.mu.Lock()
			s.limits[limit] |= method
			s.mu.Unlock()
		}
	}
	return inOrder(limits)
}

// areForOtherMethods tells a LimitsFor that gives reads and writes different limits from a change of plan.
func (s *ruleState) areForOtherMethods(limits []ratelimit.Limit, method methods) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return method != noMethod && slices.ContainsFunc(limits, func(limit ratelimit.Limit) bool {
		limit.Burst = cmp.Or(limit.Burst, limit.Rate)
		return s.limits[limit] != noMethod && s.limits[limit]&method == 0
	})
}

func (s *ruleState) knownLimits() []ratelimit.Limit {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Keys(s.limits))
}
