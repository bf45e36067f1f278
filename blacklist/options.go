package blacklist

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"go.opentelemetry.io/otel/metric"
)

// Options configures a Blacklist. The zero value is ready to use.
type Options struct {
	// Allowlist holds the subjects that pass whatever is banned: addresses, CIDRs and "user:<id>".
	// Default: none.
	Allowlist []string

	// Subscriptions are URLs or files whose lists are imported at intervals. Default: none.
	Subscriptions []Subscription

	// TrustedProxies are the networks of the program's own proxies. An import warns if its list
	// covers one of them. Default: none.
	TrustedProxies []netip.Prefix

	// AutoBan turns strikes into bans. Default: off.
	AutoBan AutoBan

	// OnBan is called once for each manual or automatic ban, on the instance
	// that made it. It may run inside a request, so keep it quick. Default: none.
	//
	// While Redis is down each instance bans by its own count of strikes, so it can then be called on several.
	OnBan func(Ban)

	// OnUnban is called on every connected instance, just before an unban takes effect there. Use
	// it to clear other state that is held against the subject, such as its rate limits. Default:
	// none.
	OnUnban func(Subject)

	// Prefix starts every Redis key. Default: "ginshield".
	Prefix string

	// Budget is the longest wait for a Redis that has stopped answering. Default: 100 ms.
	Budget time.Duration

	// Logger receives changes of state. Default: slog.Default().
	Logger *slog.Logger

	// MeterProvider receives metrics. Default: none.
	MeterProvider metric.MeterProvider
}

// AutoBan says how many strikes earn a ban, and how long it lasts.
type AutoBan struct {
	// Strikes is how many strikes within Window earn a ban. Default: 0, which turns automatic bans off.
	Strikes int

	// Window is how long strikes add up, from a subject's first strike. Default: 1 minute.
	Window time.Duration

	// Duration is the length of a first ban. Each further one lasts twice as
	// long as the one before. Default: 10 minutes.
	Duration time.Duration

	// MaxDuration is the longest ban. Default: 24 hours, or Duration if that is longer.
	MaxDuration time.Duration

	// ForgetAfter is how long an offender must go without a ban or a strike before its next ban is
	// as short as a first one. Default: 24 hours.
	ForgetAfter time.Duration

	// MaxBans is the most automatic bans that may be in force at once. At that number no new ones
	// are made. Manual and imported bans do not count. Default: 100,000.
	MaxBans int
}

// resolve fills in the defaults and checks the result.
func (a AutoBan) resolve() (AutoBan, error) {
	if a.Strikes == 0 && a != (AutoBan{}) {
		return a, errors.New("option AutoBan: Strikes is 0, so its other fields would do nothing")
	}
	a.Window = cmp.Or(a.Window, time.Minute)
	a.Duration = cmp.Or(a.Duration, min(10*time.Minute, cmp.Or(a.MaxDuration, time.Hour)))
	a.MaxDuration = cmp.Or(a.MaxDuration, max(24*time.Hour, a.Duration))
	a.ForgetAfter = cmp.Or(a.ForgetAfter, 24*time.Hour)
	a.MaxBans = cmp.Or(a.MaxBans, 100_000)
	switch {
	case a.Strikes < 0 || a.MaxBans < 0:
		return a, fmt.Errorf("option AutoBan: Strikes %d and MaxBans %d must not be negative", a.Strikes, a.MaxBans)
	case min(a.Window, a.Duration, a.ForgetAfter) < time.Millisecond:
		return a, fmt.Errorf("option AutoBan: Window %v, Duration %v and ForgetAfter %v must be at least 1ms",
			a.Window, a.Duration, a.ForgetAfter)
	case a.MaxDuration < a.Duration:
		return a, fmt.Errorf("option AutoBan: MaxDuration %v is shorter than Duration %v", a.MaxDuration, a.Duration)
	}
	return a, nil
}
