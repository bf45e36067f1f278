package middleware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/ratelimit"
)

// Override replaces a rule's limits while the program runs: for one subject, for one key, or for everyone. An
// override for a subject or a key outranks an override for everyone.
type Override struct {
	Rule string `json:"rule"`
	// Subject is a user or an address. An IPv6 address stands for its network.
	Subject blacklist.Subject `json:"subject,omitzero"`
	// Key is a key of a rule ByKey, or of a Keyed. Guard.Overrides lists a key as "key#<digest>", and that form is
	// accepted in place of the key.
	Key string `json:"key,omitempty"`
	// Everyone makes the override apply to all callers. It must be set explicitly, so that a Subject or Key that is
	// empty by mistake does not change everyone's limits.
	Everyone bool              `json:"everyone,omitempty"`
	Limits   []ratelimit.Limit `json:"limits"`
}

const maxOverrideLimits = 8

var (
	errNoRule = errors.New("there is no rule")
	keyDigest = regexp.MustCompile(`^` + keyDigestMark + `[\w-]{22}$`)
)

// SetOverride puts an override in force: on this instance by the time it returns, and on the other instances within
// a second. Callers keep their usage. SetOverride fails while Redis is unavailable.
//
// Each limit of an override continues the count of one of the rule's: the limit with the same period, or else the next
// longer, or else the longest. See ratelimit.Limiter.Carry for how usage is converted.
//
// At most 1,000 overrides can be in force; for more, use Rule.LimitsFor. If Redis loses them, a running instance writes
// them back at its next request. Without Redis they end with the process.
func (g *Guard) SetOverride(ctx context.Context, o Override) error {
	caller, err := g.callerOf(o)
	err = cmp.Or(err, g.checkOverride(o), ctx.Err())
	if err == nil {
		err = g.overrides.Put(o.Rule, caller, inOrder(o.Limits))
	}
	if err != nil {
		return fmt.Errorf("middleware: override: %w", err)
	}
	g.log.Info("ginshield: limits overridden", "rule", o.Rule, "caller", caller, "limits", o.Limits)
	return nil
}

// inOrder returns each limit once, and the shortest period first.
func inOrder(limits []ratelimit.Limit) []ratelimit.Limit {
	return fromStore(bucket.InOrder(forStore(limits)))
}

// RemoveOverride removes the override that has the same Rule, Subject, Key and Everyone as o. It reports false if
// there was no such override.
func (g *Guard) RemoveOverride(ctx context.Context, o Override) (removed bool, err error) {
	caller, err := g.callerOf(o)
	err = cmp.Or(err, ctx.Err())
	if err == nil {
		removed, err = g.overrides.Remove(o.Rule, caller)
	}
	if err != nil {
		return false, fmt.Errorf("middleware: override: %w", err)
	}
	if removed {
		g.log.Info("ginshield: override removed", "rule", o.Rule, "caller", caller)
	}
	return removed, nil
}

// Overrides lists the overrides in force, with the most recently set last.
func (g *Guard) Overrides() []Override {
	list := []Override{}
	for _, e := range g.overrides.Current().InForce() {
		o := Override{Rule: e.Rule, Everyone: e.Caller == "", Limits: slices.Clone(e.Limits)}
		if strings.HasPrefix(e.Caller, keyDigestMark) {
			o.Key = e.Caller
		} else {
			o.Subject, _ = blacklist.ParseSubject(e.Caller) // the zero Subject for everyone
		}
		list = append(list, o)
	}
	return list
}

// callerOf returns the name under which an override is stored, or "" for everyone.
func (g *Guard) callerOf(o Override) (string, error) {
	hasSubject := o.Subject != blacklist.Subject{}
	hasKey := o.Key != ""
	switch {
	case hasSubject && hasKey, o.Everyone == (hasSubject || hasKey):
		return "", errors.New("give exactly one of subject, key and everyone")
	case o.Everyone || keyDigest.MatchString(o.Key):
		return o.Key, nil
	}
	return g.overrideName(g.ownerNamed(o.Subject, o.Key)), g.clients.CheckOneClient(o.Subject)
}

func (g *Guard) checkOverride(o Override) error {
	rule := g.ruleStates()[o.Rule]
	who := g.ownerNamed(o.Subject, o.Key)
	switch {
	case rule == nil:
		return fmt.Errorf("%w %.80q", errNoRule, o.Rule)
	case len(o.Limits) == 0 || len(o.Limits) > maxOverrideLimits:
		return fmt.Errorf("give 1 to %d limits, not %d", maxOverrideLimits, len(o.Limits))
	case who.by == ByUser && !rule.isBy(ByUser):
		return fmt.Errorf("rule %q does not limit by user", o.Rule)
	case o.Key != "" && !rule.isBy(ByKey):
		return fmt.Errorf("rule %q does not limit by key", o.Rule)
	}
	return validate(o.Limits)
}
