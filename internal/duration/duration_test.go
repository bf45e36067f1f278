package duration

import (
	"testing"
	"time"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"s": time.Second, "second": time.Second, "15m": 15 * time.Minute, "2 hours": 2 * time.Hour,
		"7d": 7 * day, "1h30m": 90 * time.Minute, "250ms": 250 * time.Millisecond,
		" 15m ": 15 * time.Minute, "7 Days": 7 * day, "1H 30m": 90 * time.Minute,
	} {
		if got, ok := Parse(text); !ok || got != want {
			t.Errorf("%q: got %v, %v", text, got, ok)
		}
	}
	for _, text := range []string{"", " ", "1 5m", "7", "fortnight", "1.5d", "999999d"} {
		if got, ok := Parse(text); ok {
			t.Errorf("%q: got %v", text, got)
		}
	}
}

func TestParseStrict(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"1s": time.Second, "15m": 15 * time.Minute, "15 Min": 15 * time.Minute,
		"7D": 7 * day, "1H 30M": 90 * time.Minute, "1500ms": 1500 * time.Millisecond,
	} {
		if got, err := ParseStrict(text); err != nil || got != want {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "7", "d", "hours", "M", "1M", " 1.5 M ", "15ms", "15us", "0s", "-1h"} {
		if got, err := ParseStrict(text); err == nil {
			t.Errorf("%q: got %v", text, got)
		}
	}
}

func TestFormatIsShortAndReadsBack(t *testing.T) {
	for want, d := range map[string]time.Duration{
		"s": time.Second, "90s": 90 * time.Second, "h": time.Hour, "36h": 36 * time.Hour,
		"7d": 7 * day, "1.5s": 1500 * time.Millisecond,
	} {
		if back, _ := Parse(Format(d)); Format(d) != want || back != d {
			t.Errorf("%v is %q, which reads as %v", d, Format(d), back)
		}
	}
}
