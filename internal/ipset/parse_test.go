package ipset

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

var lists = map[string]string{
	"plain":      "203.0.113.7\n198.51.100.0/24\n2001:db8:bad::/48\n",
	"comments":   "#\n# three entries, from 192.0.2.1\n203.0.113.7 # one\n\n198.51.100.0/24\n2001:db8:bad::/48",
	"semicolons": " ; header\n203.0.113.7/32 ; A1\n198.51.100.0/24;A2\n2001:db8:bad::/48 ; A3\n",
	"columns":    "203.0.113.7\t9\n\"198.51.100.0/24\",\"4.5\"\n2001:db8:bad::/48 12:30\n",
	"windows":    "\ufeff 203.0.113.7 \r\n\r\n198.51.100.77/24\r\n2001:DB8:BAD::/48\r\n203.0.113.7",
	"lone CR":    "# list\r203.0.113.7\r198.51.100.0/24\r2001:db8:bad::/48\r",
	"UTF-16":     "\xff\xfe" + strings.Join(strings.Split("203.0.113.7\n198.51.100.0/24\n2001:db8:bad::/48", ""), "\x00") + "\x00",
}

func TestListsAsPeopleSaveThem(t *testing.T) {
	for name, list := range lists {
		networks, err := Parse(strings.NewReader(list))
		if got := fmt.Sprint(slices.Collect(NewSet(networks).All())); err != nil || got != "[198.51.100.0/24 203.0.113.7/32 2001:db8:bad::/48]" {
			t.Errorf("%s: %s, %v", name, got, err)
		}
	}
}

func TestBadLineIsNamed(t *testing.T) {
	for _, line := range []string{"203.0.113.300", "address", "10.0.0.1-10.0.0.9", "10.0.0.1 - 10.0.0.9", "10.0.0.0 255.0.0.0", "10.0.0.1;10.0.0.2"} {
		if _, err := Parse(strings.NewReader("10.0.0.1\r\n# x\r\n" + line)); err == nil || !strings.Contains(err.Error(), `line 3: "`+line+`"`) {
			t.Errorf("%q: %v", line, err)
		}
	}
}

type endless string

func (e endless) Read(p []byte) (int, error) { return copy(p, e), nil }

func TestOversizedListIsRefused(t *testing.T) {
	const maxEntries, maxBytes = 3, 100
	for list, want := range map[string]error{
		strings.Repeat("::1\n", maxEntries):   nil,
		strings.Repeat("::1\n", maxEntries+1): ErrTooLarge,
		strings.Repeat("\n", maxBytes):        nil,
		strings.Repeat("\n", maxBytes+1):      ErrTooLarge,
	} {
		if _, err := parse(strings.NewReader(list), maxEntries, maxBytes); !errors.Is(err, want) {
			t.Errorf("%q: %v", list, err)
		}
	}
	if _, err := Parse(endless(strings.Repeat("x", 1024))); err == nil || !strings.Contains(err.Error(), "line 1: longer") {
		t.Error(err)
	}
}

func FuzzParse(f *testing.F) {
	for _, list := range lists {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		_, _ = FromChunks([]string{list}) // must not panic
		networks, err := Parse(strings.NewReader(list))
		if err != nil {
			return
		}
		stored, err := FromChunks(NewSet(slices.Clone(networks)).Chunks())
		for _, network := range networks {
			again, _ := ParseNetwork(Format(network))
			if entry, _ := stored.Covering(network); err != nil || entry != network || again != network {
				t.Fatalf("%v came back as %v and %v: %v", network, entry, again, err)
			}
		}
	})
}
