package telemetry

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// docs holds the page on monitoring, and in a directory of that name the alerts and the dashboard.
const docs = "../../../docs"

func read(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// codeOnPage returns the page's first block of code in a language.
func codeOnPage(t *testing.T, language string) string {
	t.Helper()
	_, rest, found := strings.Cut(read(t, docs, "monitoring.md"), "```"+language+"\n")
	if !found {
		t.Fatal("the page has no block of", language)
	}
	code, _, _ := strings.Cut(rest, "```")
	return code
}

func TestPageShowsTheRecipeThatIsTested(t *testing.T) {
	tested := strings.Replace(read(t, "recipe_test.go"), "package telemetry", "package main", 1)
	if codeOnPage(t, "go") != tested {
		t.Errorf("the page should show:\n%s", tested)
	}
}
