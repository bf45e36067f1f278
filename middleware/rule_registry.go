package middleware

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/middleware/internal/inflight"
	"github.com/ginshield/ginshield/ratelimit"
)

// maxKnown bounds the limits, and the different rules, that are remembered under one name for the admin routes.
const maxKnown = 64

// ruleState is shared by the rules of one name.
type ruleState struct {
	name, strikeReason string
	problems           problems
	slots              inflight.Slots[*gin.Context]
	allowed, refused   metrics.Counter
	shadowed           atomic.Int64
	shadowLog          everyMinute

	mu        sync.Mutex // guards enforcers, and is held while known is replaced
	enforcers []*enforcer
	known     atomic.Pointer[[]knownLimit]
}

// knownLimit is one that a rule has had on this instance.
type knownLimit struct {
	bucket.Limit
	givenTo methods
}

func (g *Guard) register(r Rule) *enforcer {
	if err := g.checkRule(r); err != nil {
		panic(fmt.Sprintf("middleware: rule %q: %v", r.Name, err))
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	state := g.rules[r.Name]
	if state == nil {
		state = &ruleState{name: r.Name, strikeReason: "kept exceeding the limit " + r.Name, problems: problemsOf(r.Name)}
		state.known.Store(new([]knownLimit))
		g.rules[r.Name] = state
	}
	r.Limits = inOrder(r.Limits)
	state.adopt(r.Limits, noMethod)
	e := &enforcer{Rule: r, guard: g, state: state, strikes: g.autoBan && r.By != ByKey && !r.Shadow && !r.NoStrikes}
	e.fixed = g.quota(bucket.Spec{Limits: forStore(r.Limits)})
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
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.enforcers
}

func (s *ruleState) isBy(by By) bool {
	return slices.ContainsFunc(s.allEnforcers(), func(e *enforcer) bool { return e.By == by })
}

func (s *ruleState) hasPlans() bool {
	return slices.ContainsFunc(s.allEnforcers(), func(e *enforcer) bool { return e.LimitsFor != nil })
}

// methods is a set of HTTP methods. All uncommon ones count as one.
type methods = bucket.Kinds

// noMethod stands for what is not a request under the rule, such as an operator's look.
const noMethod methods = 0

func methodOf(r *http.Request) methods {
	common := []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodHead}
	return 1 << (slices.Index(common, r.Method) + 1)
}

// adopt remembers that limits were given to a method.
func (s *ruleState) adopt(limits []ratelimit.Limit, method methods) {
	for _, limit := range limits {
		met := knownLimit{bucket.Limit(limit).WithBurst(), method}
		if _, isNews := placeOf(*s.known.Load(), met); isNews {
			s.learn(met)
		}
	}
}

// placeOf returns a limit's index among those known, or their number, and whether it adds anything that there is room for.
func placeOf(known []knownLimit, met knownLimit) (index int, isNews bool) {
	for i := range known {
		if known[i].Limit == met.Limit {
			return i, met.givenTo&^known[i].givenTo != noMethod
		}
	}
	return len(known), len(known) < maxKnown
}

func (s *ruleState) learn(met knownLimit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	known := slices.Clone(*s.known.Load())
	if i, isNews := placeOf(known, met); i < len(known) {
		known[i].givenTo |= met.givenTo
	} else if isNews {
		known = append(known, met)
	}
	s.known.Store(&known)
}

// knownOf helps to tell a LimitsFor that gives reads and writes different limits from a change of plan. It returns the
// methods that all of some limits have been given to, and the limits that have been given only to others than one method.
func (s *ruleState) knownOf(limits []bucket.Limit, method methods) (givenTo methods, ofOthers []bucket.Limit) {
	givenTo = ^noMethod
	for _, known := range *s.known.Load() {
		if slices.ContainsFunc(limits, func(l bucket.Limit) bool { return l.WithBurst() == known.Limit }) {
			givenTo &= known.givenTo
		} else if known.givenTo != noMethod && known.givenTo&method == 0 {
			ofOthers = append(ofOthers, known.Limit)
		}
	}
	return givenTo, ofOthers
}

func (s *ruleState) knownLimits() (limits []bucket.Limit) {
	for _, known := range *s.known.Load() {
		limits = append(limits, known.Limit)
	}
	return limits
}
