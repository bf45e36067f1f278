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

// knownLimit is a limit that a rule has had on this instance, and the HTTP methods that it was given to.
type knownLimit struct {
	bucket.Limit
	givenTo methods
}

// register returns the enforcer of a rule, which shares a ruleState with the other rules of its name. It panics if
// the rule is invalid.
func (g *Guard) register(r Rule) *enforcer {
	if err := g.checkRule(r); err != nil {
		panic(fmt.Sprintf("middleware: rule %q: %v", r.Name, err))
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	state := g.rules[r.Name]
	if state == nil {
		state = &ruleState{
			name:         r.Name,
			strikeReason: "kept exceeding the limit " + r.Name,
			problems:     problemsOf(r.Name),
		}
		state.known.Store(new([]knownLimit))
		g.rules[r.Name] = state
	}
	r.Limits = inOrder(r.Limits)
	state.noteLimits(r.Limits, noMethod)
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

// add remembers an enforcer for the admin routes, unless an equivalent enforcer is already known.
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

// methods is a set of HTTP methods. All uncommon methods share one bit.
type methods = bucket.Kinds

// noMethod is used where the method does not matter or is not known, as when an operator inspects a caller.
const noMethod methods = 0

func methodOf(r *http.Request) methods {
	common := []string{
		http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodHead,
	}
	return 1 << (slices.Index(common, r.Method) + 1)
}

// noteLimits remembers that limits were given to a method. It takes no lock if that is already known.
func (s *ruleState) noteLimits(limits []ratelimit.Limit, method methods) {
	for _, limit := range limits {
		met := knownLimit{bucket.Limit(limit).WithBurst(), method}
		if _, isNews := placeOf(*s.known.Load(), met); isNews {
			s.learn(met)
		}
	}
}

// placeOf returns a limit's index in known, or len(known) if the limit is not there. isNews is true if the limit
// has a new method, or is new itself and there is room for it.
func placeOf(known []knownLimit, met knownLimit) (index int, isNews bool) {
	for i := range known {
		if known[i].Limit == met.Limit {
			return i, met.givenTo&^known[i].givenTo != noMethod
		}
	}
	return len(known), len(known) < maxKnown
}

// learn adds a limit or its method to known. It replaces the list, because requests read the list without a lock.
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

// knownOf returns the values of bucket.Spec's GivenTo and Unrelated, which tell a LimitsFor that gives reads and
// writes different limits from a change of plan. givenTo is the methods that every one of limits has been given to.
// ofOthers is the other known limits that have been given only to methods other than method.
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
