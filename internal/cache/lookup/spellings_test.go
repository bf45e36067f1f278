package lookup

import (
	"strings"
	"testing"
	"time"
)

// padded returns the nth of the endless spellings that fold to a key.
func padded(key string, n int) string { return key + strings.Repeat(" ", n+1) }

// spentLimit returns a limit under which "abc" has used up its ration, in a window that begins at start.
func spentLimit(t *testing.T) (limit *spellingLimit, start time.Time) {
	t.Helper()
	limit, start = newSpellingLimit(nil), time.Unix(1000, 0)
	for n := range maxSpellings {
		// A spelling that is repeated counts once.
		for range 2 {
			if !limit.admit(padded("abc", n), "abc", start) {
				t.Fatalf("spelling %d is refused", n)
			}
		}
	}
	return limit, start
}

func TestPastTheRationOnlyKnownSpellingsAreLoaded(t *testing.T) {
	limit, start := spentLimit(t)
	if limit.admit("aBc", "abc", start) {
		t.Error("a further spelling is admitted")
	}
	if !limit.admit(padded("abc", 0), "abc", start) {
		t.Error("a spelling within the ration is refused")
	}
}

func TestEachKeyHasARationOfItsOwn(t *testing.T) {
	limit, start := spentLimit(t)
	if !limit.admit("xYz", "xyz", start) {
		t.Error("another key's spelling is refused")
	}
}

func TestRationIsRenewedWhenItsWindowEnds(t *testing.T) {
	limit, start := spentLimit(t)
	end := start.Add(spellingWindow)
	if limit.admit("aBc", "abc", end.Add(-time.Millisecond)) {
		t.Error("admitted before the end")
	}
	if !limit.admit("aBc", "abc", end) {
		t.Error("refused at the end")
	}
}
