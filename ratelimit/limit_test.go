package ratelimit

import (
	"strings"
	"testing"
	"time"
)

var spellings = map[string]Limit{
	"100/s": PerSecond(100), "100/S": PerSecond(100), "100/sec": PerSecond(100),
	" 100 / second ": PerSecond(100), "100/1s": PerSecond(100),
	"30/m": PerMinute(30), "5/h": PerHour(5), "1000/day": PerDay(1000),
	"20/15m":         {20, 15 * time.Minute, 20},
	"20 / 2 hours":   {20, 2 * time.Hour, 20},
	"1/250ms":        {1, 250 * time.Millisecond, 1},
	"100/m burst 20": {100, time.Minute, 20},
}

func TestParseLimit(t *testing.T) {
	for text, want := range spellings {
		if got, err := ParseLimit(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{
		"", "100", "0/s", "-1/s", "1.5/s", "5/0s", "5/-1s",
		"100/fortnight", "5/s burst 0", "99999999999999999999/s", "1/99999d",
	} {
		if _, err := ParseLimit(text); err == nil || !strings.Contains(err.Error(), `"`+text+`"`) {
			t.Errorf("%q: want an error that names it, got %v", text, err)
		}
	}
}

func FuzzParseLimit(f *testing.F) {
	for text := range spellings {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		limit, err := ParseLimit(text)
		if err != nil {
			return
		}
		if again, err := ParseLimit(limit.String()); again != limit || err != nil {
			t.Errorf("%q is %v, which reads back as %v, %v", text, limit, again, err)
		}
		if d := take(t, open(t, nil, Options{}), "k", limit, 1); !d.Allowed || d.Remaining != limit.Burst-1 {
			t.Errorf("%v: the first request got %+v", limit, d)
		}
	})
}
