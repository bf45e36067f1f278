// Package adoption shows what it takes to cache an app that was written without ginshield. The app is package blog,
// and the whole change is cache.patch. The test applies the patch to a copy, and runs the blog's own tests on that
// copy with the cache on, off, in a dry run and verifying its hits.
package adoption

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// printStats is put at the start of the patched app's Close, to show that the cache was at work.
const printStats = `
	s := a.cache.Stats().Lookups["(scope)"]
	println("hits", s.Hits+s.NullHits, "off", s.Uncached["off"], "checked", s.Checked)
	for _, q := range a.cache.Stats().Queries {
		for reason := range q.Uncached {
			println(reason, "at", q.Callers[0], q.SQL)
		}
	}
`

func TestBlogPassesItsOwnTestsInEachStateOfTheCache(t *testing.T) {
	patch, app := cachetest.Must(filepath.Abs("cache.patch")), cachetest.Must(filepath.Abs("../blog/app.go"))
	changed := regexp.MustCompile(`(?m)^[+-]([^+-]|$)`).FindAll(cachetest.Must(os.ReadFile(patch)), -1)
	t.Logf("the patch adds or removes %d lines", len(changed))
	if len(changed) > 20 {
		t.Error("that is too many")
	}

	dir := t.TempDir()
	patched, overlay := filepath.Join(dir, "app.go"), filepath.Join(dir, "overlay.json")
	cachetest.Check(t, os.WriteFile(patched, cachetest.Must(os.ReadFile(app)), 0o600))
	run(t, exec.Command("git", "-C", dir, "apply", patch))
	source := string(cachetest.Must(os.ReadFile(patched)))
	source = strings.Replace(source, "Close() error {", "Close() error {"+printStats, 1)
	cachetest.Check(t, os.WriteFile(patched, []byte(source), 0o600))
	cachetest.Check(t, os.WriteFile(overlay, fmt.Appendf(nil, `{"Replace": {%q: %q}}`, app, patched), 0o600))

	const trending = `(?s:.*)clock or random function at \S+/blog/reads.go:\d+ SELECT .* > datetime\(\?, \?\)`
	for state, want := range map[string]string{
		"on": `hits [3-9]\d off 0 checked 0` + trending, "dry": `hits [3-9]\d off 0 checked 0` + trending,
		"verified": `hits [3-9]\d off 0 checked [3-9]\d`, "off": `hits 0 off [1-9]\d`,
	} {
		t.Setenv("CACHE", state)
		out := run(t, exec.Command("go", "test", "-v", "-count=1", "-overlay", overlay, "../blog"))
		t.Logf("with the cache %s:\n%s", state, out)
		if !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("want %s", want)
		}
	}
}

func run(t *testing.T, command *exec.Cmd) string {
	t.Helper()
	out, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, out)
	}
	return string(out)
}
