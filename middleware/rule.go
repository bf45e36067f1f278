package middleware

import (
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// Rule says who is limited and how. It needs a Name, and Limits, LimitsFor or MaxInFlight.
type Rule struct {
	// Name tells the rule's buckets from others, and labels its metrics. Rules
	// with the same name and limit share buckets.
	Name string

	// Limits all apply, shortest period first, so a refused burst does not
	// spend a daily quota.
	Limits []ratelimit.Limit

	// LimitsFor chooses the limits for each request, such as those of the user's plan. A request for which it
	// returns no limits is unlimited. When the limits of a user or a key change, its usage is kept.
	//
	// An address has no plan, since many people may share it: each result has separate buckets there. LimitsFor may
	// give reads and writes different limits. If it chooses by anything else in the request, return that from Key too.
	// Its buckets are not shared with a rule of the same name that has Limits.
	LimitsFor func(*gin.Context) []ratelimit.Limit

	// MaxInFlight bounds the requests that each caller has in progress, on each
	// instance. Default: 0, no bound.
	//
	// A request stops counting when its handlers return or its client hangs up. A handler that goes on regardless
	// counts against a second bound of twice this number, so that a client cannot pile up work by hanging up.
	MaxInFlight int

	// By says who owns a bucket. Default: ByIP.
	By By

	// Key names the bucket under ByKey. Under ByIP and ByUser it gives each
	// caller a bucket for each key, such as c.FullPath(). Keys reach Redis only
	// as digests, and never logs or metrics. Default: none.
	Key func(*gin.Context) string

	// Cost returns the request's price in tokens; 0 is free. Default: 1.
	//
	// A cost above the burst can never be paid, and gets 429 without Retry-After.
	Cost func(*gin.Context) int

	// FinalCost returns the price once the handlers have run. Cost, or else one
	// token, is taken before them, and the difference is refunded or charged
	// afterwards. A debt refuses later requests until it is repaid. See
	// CountOnly. Default: none.
	//
	// The headers are sent before the final cost is known, and do not show it. A handler that panics gets no refund.
	FinalCost func(*gin.Context) int

	// NoStrikes keeps the rule's refusals from counting towards a ban, as for a
	// quota that paying users run out of. Default: false.
	NoStrikes bool

	// Skip exempts a request from the rule. Default: none.
	Skip func(*gin.Context) bool

	// Shadow counts and logs what the rule would refuse, but refuses nothing,
	// sets no header and earns no strike. Default: false.
	Shadow bool
}

// CountOnly returns a Rule.FinalCost under which a request costs one token if it is answered with one of the
// statuses, such as 401 for a failed login, and otherwise costs nothing. A request also costs one token if it has
// an error in c.Errors but no answer yet, since an earlier middleware will write the answer for that error.
func CountOnly(statuses ...int) func(*gin.Context) int {
	mustBeStatuses("CountOnly", statuses)
	return func(c *gin.Context) int {
		hasUnansweredError := len(c.Errors) > 0 && !c.Writer.Written()
		if slices.Contains(statuses, c.Writer.Status()) || hasUnansweredError {
			return 1
		}
		return 0
	}
}

func mustBeStatuses(function string, statuses []int) {
	if len(statuses) == 0 || slices.Min(statuses) < 100 || slices.Max(statuses) > 599 {
		panic(fmt.Sprintf("middleware: %s%v: want one or more HTTP statuses", function, statuses))
	}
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
	hasLimits := len(r.Limits) > 0 || r.LimitsFor != nil
	hasCost := r.Cost != nil || r.FinalCost != nil
	switch {
	case !validRuleName.MatchString(r.Name):
		return errors.New("the name must be 1 to 64 letters, digits and _.:/-")
	case r.MaxInFlight < 0:
		return fmt.Errorf("field MaxInFlight is %d: must not be negative", r.MaxInFlight)
	case len(r.Limits) > 0 && r.LimitsFor != nil:
		return errors.New("set only one of Limits and LimitsFor")
	case !hasLimits && (r.MaxInFlight == 0 || hasCost):
		return errors.New("set one of Limits and LimitsFor, or MaxInFlight without a cost")
	case r.By < ByIP || r.By > ByKey:
		return fmt.Errorf("field By is %d: want ByIP, ByUser or ByKey", r.By)
	case r.By == ByUser && g.user == nil:
		return errors.New("a limit by user needs Options.User")
	case r.By == ByKey && r.Key == nil:
		return errors.New("a limit ByKey needs Key")
	}
	return validate(r.Limits)
}

func validate(limits []ratelimit.Limit) error {
	for _, limit := range limits {
		if err := limit.Validate(); err != nil {
			return err
		}
	}
	return nil
}
