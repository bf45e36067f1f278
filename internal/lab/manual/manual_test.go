// Package manual tests the README and the pages under docs: that their links lead somewhere, that their Go compiles,
// and that what can be run works. The snippets are compiled as one file, after testdata/prelude.txt.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

func pages(t *testing.T) []string {
	root := testutil.ModuleDir(t)
	return append(must(filepath.Glob(filepath.Join(root, "docs", "*.md"))), filepath.Join(root, "README.md"))
}

var (
	codeBlock   = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	inlineCode  = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`) // one without a scheme
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

func prose(page string) string {
	return codeBlock.ReplaceAllString(string(must(os.ReadFile(page))), "")
}

// anchors returns the names that GitHub gives a page's headings.
func anchors(page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(prose(page), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	t.Parallel()
	linked := map[string]bool{}
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(inlineCode.ReplaceAllString(prose(page), ""), -1) {
			target, anchor := page, match[2]
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			if _, err := os.Stat(target); err != nil || anchor != "" && !slices.Contains(anchors(target), anchor) {
				t.Errorf("%s: %s leads nowhere", filepath.Base(page), match[0])
			}
			linked[target] = linked[target] || filepath.Base(page) == "README.md"
		}
	}
	for _, page := range pages(t) {
		if !linked[page] && filepath.Base(page) != "README.md" {
			t.Errorf("the README does not link to %s", filepath.Base(page))
		}
	}
}
