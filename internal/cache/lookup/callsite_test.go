package lookup

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
)

// The tests' own functions are in this package, and so count as a library. Package testing, which calls them,
// stands for the program.

func callSiteBelow(frames int) string {
	if frames == 0 {
		return callSite()
	}
	return callSiteBelow(frames - 1)
}

func TestCallSiteIsTheFirstLineOutsideTheLibraries(t *testing.T) {
	_, file, line, _ := runtime.Caller(1)
	want := fmt.Sprint(file, ":", line)
	for _, frames := range []int{1, 11, 12, 13, 50} { // the stack is read twelve frames at a time
		if got := callSiteBelow(frames); got != want {
			t.Errorf("below %d frames: got %q, want %q", frames, got, want)
		}
	}
	var got string
	_ = slices.IndexFunc([]int{0}, func(int) bool {
		got = callSiteBelow(1)
		return true
	})
	if got != want {
		t.Errorf("below package slices: got %q, want %q", got, want)
	}
}

func TestNearestCallerOutsideTheLibrariesIsTheCallSite(t *testing.T) {
	var got string
	_ = strings.IndexFunc("x", func(rune) bool {
		got = callSiteBelow(1)
		return true
	})
	if !strings.Contains(got, "strings/strings.go:") {
		t.Errorf("got %q", got)
	}
}

func TestSearchForACallSiteEndsOnADeepStack(t *testing.T) {
	if got := callSiteBelow(200); got != "" {
		t.Errorf("got %q", got)
	}
}
