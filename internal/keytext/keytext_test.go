package keytext

import (
	"regexp"
	"strings"
	"testing"
)

// Stored keys are made of these, so they must not change between releases.
func TestKnownValues(t *testing.T) {
	if got := Safe("SKU-1_a.b") + " " + Safe(""); got != "SKU-1_a.b #47DEQpj8HBSa-_TImW-5JA" {
		t.Error(got)
	}
}

func TestAnyTextBecomesAShortPlainKeyOfItsOwn(t *testing.T) {
	plain, seen := regexp.MustCompile(`^#?[\w.-]{1,40}$`), map[string]bool{}
	for _, text := range []string{
		"", "a", "a b", "a:b", "{a}", "a\n", "\xff",
		strings.Repeat("a", 41), strings.Repeat("a", 1<<20), Safe("a b"), Digest("a b"),
	} {
		key := Safe(text)
		if !plain.MatchString(key) || seen[key] {
			t.Errorf("%.20q is %q", text, key)
		}
		seen[key] = true
	}
}

func TestRandomIsLettersAndDigits(t *testing.T) {
	if a, b := Random(), Random(); a == b || !regexp.MustCompile(`^[A-Z0-9]{16}$`).MatchString(a) {
		t.Error(a, b)
	}
}
