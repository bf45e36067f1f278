package ratelimit

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/internal/duration"
)

// Limit describes a token bucket. The bucket holds Burst tokens and regains Rate of
// them every Period, so over a time t it admits Burst plus the refill of t.
//
// As text it reads "100/s", "20/15m" or "100/m burst 20", in a flag
// (flag.TextVar) or a configuration file.
//
// On Redis, the time to regain one token is rounded up to a multiple of 119 ns. So the refill is 0.1% slow at 10,000/s,
// 7% slow at 1,000,000/s, and never above 8,400,000/s. To limit more bytes than that, count in kilobytes.
type Limit struct {
	Rate   int
	Period time.Duration
	Burst  int // default: Rate
}

const day = 24 * time.Hour

// PerSecond returns a limit of n a second, with a burst of n.
func PerSecond(n int) Limit { return Limit{Rate: n, Period: time.Second, Burst: n} }

// PerMinute returns a limit of n a minute, with a burst of n.
func PerMinute(n int) Limit { return Limit{Rate: n, Period: time.Minute, Burst: n} }

// PerHour returns a limit of n an hour, with a burst of n.
func PerHour(n int) Limit { return Limit{Rate: n, Period: time.Hour, Burst: n} }

// PerDay returns a limit of n in 24 hours, with a burst of n.
func PerDay(n int) Limit { return Limit{Rate: n, Period: day, Burst: n} }

var limitSyntax = regexp.MustCompile(`^(\d+)\s*/\s*(.+?)(?:[\s,]+burst[\s=]+(\d+))?$`)

// ParseLimit reads a limit such as "100/s", "100 / minute", "20/15m" or
// "100/m burst 20". Case does not matter.
func ParseLimit(text string) (Limit, error) {
	parts := limitSyntax.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if parts == nil {
		return Limit{}, fmt.Errorf("ratelimit: limit %q: want a form such as 100/s or 20/15m", text)
	}
	rate, rateErr := strconv.Atoi(parts[1])
	burst, burstErr := strconv.Atoi(cmp.Or(parts[3], parts[1]))
	if rateErr != nil || burstErr != nil {
		return Limit{}, fmt.Errorf("ratelimit: limit %q: the number is too large", text)
	}
	period, ok := duration.Parse(parts[2])
	if !ok {
		return Limit{}, fmt.Errorf(
			"ratelimit: limit %q: unknown period %q, want s, m, h, d or a duration such as 15m", text, parts[2])
	}
	if rate > 0 && burst == 0 {
		return Limit{}, fmt.Errorf("ratelimit: limit %q: burst 0 admits nothing", text)
	}
	limit := Limit{Rate: rate, Period: period, Burst: burst}
	if fault := limit.fault(); fault != "" {
		return Limit{}, fmt.Errorf("ratelimit: limit %q: %s", text, fault)
	}
	return limit, nil
}

// Validate returns an error that names what is wrong with the limit, if anything.
func (l Limit) Validate() error {
	if fault := l.fault(); fault != "" {
		return fmt.Errorf("ratelimit: limit %v: %s", l, fault)
	}
	return nil
}

// fault returns what is wrong with the limit, or "" if it is valid.
func (l Limit) fault() string {
	switch {
	case l.Rate <= 0:
		return fmt.Sprintf("rate %d must be positive", l.Rate)
	case l.Period <= 0:
		return fmt.Sprintf("period %v must be positive", l.Period)
	case l.Burst < 0:
		return fmt.Sprintf("burst %d must not be negative", l.Burst)
	case l.Period > bucket.MaxRefill || l.nanosToFill() > float64(bucket.MaxRefill):
		return "an empty bucket would take over ten years to refill"
	}
	return ""
}

// nanosToFill returns an upper bound on the time in which an empty bucket refills. It adds a nanosecond for each
// token, because a bucket rounds a token's interval up.
func (l Limit) nanosToFill() float64 {
	return (float64(l.Period)/float64(l.Rate) + 1) * float64(l.burst())
}

func (l Limit) burst() int { return cmp.Or(l.Burst, l.Rate) }

// refill returns the tokens that a bucket regains in the time d.
func (l Limit) refill(d time.Duration) float64 {
	return float64(d) * float64(l.Rate) / float64(l.Period)
}

// String returns the form that ParseLimit reads.
func (l Limit) String() string {
	text := strconv.Itoa(l.Rate) + "/" + duration.Format(l.Period)
	if l.burst() != l.Rate {
		text += " burst " + strconv.Itoa(l.Burst)
	}
	return text
}

// MarshalText implements encoding.TextMarshaler.
func (l Limit) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler through ParseLimit.
func (l *Limit) UnmarshalText(text []byte) error {
	parsed, err := ParseLimit(string(text))
	if err == nil {
		*l = parsed
	}
	return err
}
