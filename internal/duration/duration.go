// Package duration reads and writes lengths of time as people type them. It adds days, units in
// words and spaces to what time.ParseDuration reads. Parse also takes a bare unit, as in the rate
// "10/s", and ParseStrict refuses what is likely a typing mistake.
package duration

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

var (
	countOfUnit = regexp.MustCompile(`^(\d{0,5})([a-z]+)$`)
	spacedUnit  = regexp.MustCompile(`\s*([a-z]+)\s*`)
	capitalM    = regexp.MustCompile(`^[^a-zA-Z]*M\s*$`)
	units       = map[string]time.Duration{
		"s": time.Second, "sec": time.Second, "secs": time.Second, "second": time.Second, "seconds": time.Second,
		"m": time.Minute, "min": time.Minute, "mins": time.Minute, "minute": time.Minute, "minutes": time.Minute,
		"h": time.Hour, "hr": time.Hour, "hrs": time.Hour, "hour": time.Hour, "hours": time.Hour,
		"d": day, "day": day, "days": day,
	}
)

// Parse reads "s" (one second), "2 hours", "7d" and whatever time.ParseDuration reads. It ignores
// case, and spaces around the units. It reports false for any other text.
func Parse(text string) (time.Duration, bool) {
	text = spacedUnit.ReplaceAllString(strings.ToLower(strings.TrimSpace(text)), "$1")
	if parts := countOfUnit.FindStringSubmatch(text); parts != nil && units[parts[2]] != 0 {
		count, err := strconv.Atoi(cmp.Or(parts[1], "1"))
		return time.Duration(count) * units[parts[2]], err == nil
	}
	period, err := time.ParseDuration(text)
	return period, err == nil
}

// ParseStrict is Parse, but refuses what is likely a mistake: a unit with no number; "1M", which
// may mean a month; and less than a second, as when "15ms" is meant as minutes.
func ParseStrict(text string) (time.Duration, error) {
	length, ok := Parse(text)
	switch {
	case !ok || !strings.ContainsAny(text, "0123456789"):
		return 0, fmt.Errorf("duration %.40q is not a number and a unit, such as 90s, 15m or 7d", text)
	case capitalM.MatchString(text):
		return 0, fmt.Errorf("duration %.40q could be minutes or months: write m for minutes, or d for days", text)
	case length < time.Second:
		return 0, fmt.Errorf("duration %.40q is less than a second: write one such as 90s, 15m or 7d", text)
	}
	return length, nil
}

// Format returns a short text that Parse reads back. Where it can, it writes a whole number of the
// largest unit: "90s", "36h", or just "h" for one hour. Otherwise it returns d.String().
func Format(d time.Duration) string {
	period := d.String()
	for _, unit := range []string{"s", "m", "h", "d"} {
		if d == units[unit] {
			period = unit
		} else if n := d / units[unit]; n > 1 && n < 100_000 && d%units[unit] == 0 {
			period = strconv.Itoa(int(n)) + unit
		}
	}
	return period
}
