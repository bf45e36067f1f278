package blocklist

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/ginshield/ginshield/internal/ipset"
)

func read(list string) (string, error) {
	l, err := Parse(strings.NewReader(list))
	var networks []string
	for network := range ipset.NewSet(l.Networks).All() {
		networks = append(networks, ipset.Format(network))
	}
	return strings.Join(networks, " "), err
}

const lastOfV6 = "2001:db8:bad:ffff:ffff:ffff:ffff:ffff"

// All of these ban the same three subjects.
var lists = map[string]string{
	"plain": "203.0.113.7\n198.51.100.0/24\n2001:db8:bad::/48\n",
	"comments": "#\n# three entries, from 192.0.2.1\n203.0.113.7 # one, \"192.0.2.1\n" +
		"\n198.51.100.0/24#2\n2001:db8:bad::/48",
	"semicolons": " ; header\n203.0.113.7/32 ; A1\n198.51.100.0/24;A2\n2001:db8:bad::/48 ; seen with 192.0.2.9\n",
	"columns":    "203.0.113.7\t9\n\"198.51.100.0/24\",\"4.5\"\n2001:db8:bad::/48 12:30\n",
	"remarks": "203.0.113.7 - scraper\n\t198.51.100.0/24, a 5\" disk\n" +
		"2001:db8:bad::/48 host.example // old\n" +
		"203.0.113.7 - 2026-11-02\n203.0.113.7 ; in:192.0.2.0-192.0.2.9",
	"windows": "\ufeff 203.0.113.7\u00a0\r\n\r\n198.51.100.77/24\r\n2001:DB8:BAD::/48\r\n203.0.113.7\r\n\x1a",
	"lone CR": "# list\r203.0.113.7\r198.51.100.0/24\r2001:db8:bad::/48\r",
	"UTF-16": "\xff\xfe" +
		strings.Join(strings.Split("203.0.113.7\n198.51.100.0/24\n2001:db8:bad::/48", ""), "\x00") + "\x00",
	"padded": "203.000.113.007\n198.051.100.000/024\n2001:0db8:0bad::/48",
	"masks": "203.0.113.7 255.255.255.255\n198.51.100.0/255.255.255.0\n" +
		"198.51.100.0 mask 255.255.255.0\n198.51.100.0,/24\n2001:db8:bad:: / 48",
	"ranges": "203.0.113.7-203.0.113.7\n198.51.100.0 – 198.51.100.255\n" +
		"198.51.100.0 to 198.51.100.255\n2001:db8:bad:: -" + lastOfV6,
	"labels": "A: b, \"c\" #1:203.0.113.7-203.0.113.7\n" +
		"192.0.2.9 and more:198.051.100.000 - 198.051.100.255\nAS 5:2001:db8:bad::-" + lastOfV6,
	"levels": "203.000.113.007 - 203.000.113.007 , 000 , One\n" +
		"198.051.100.000 - 198.051.100.255 , 100 , Two\n2001:db8:bad::/48",
	"start and end": "Start\tEnd\tBits\n203.0.113.7\t\t\n198.51.100.0\t198.51.100.255\t24\n" +
		"2001:db8:bad::\t" + lastOfV6 + "\t48",
	"no header":     "203.0.113.7 203.0.113.7 32\n198.51.100.0 198.51.100.255 24\n2001:db8:bad:: " + lastOfV6 + " 48",
	"length column": "network,prefix length\n203.0.113.7,32\n198.51.100.0,24\n2001:db8:bad::,48",
	"spreadsheet": "sep=;\nBlocked, as of 02.11.2026 12:30;;\n;;\nNote;IP;Reported by\n" +
		"guessing, #40;=\"203.0.113.7\";192.0.2.1\n;'198.51.100.0/24;\n" +
		"\"two\n192.0.2.2; \"\"lines\"\"\";2001:db8:bad::/48;\n;;",
	"later column": "# seen,address,port\n2026-11-02 12:30:00,203.0.113.7,443\n" +
		"\"2026-11-03\",\"198.51.100.0/24\",\"80\"\n2026-11-04 | 2001:db8:bad::/48 | 22",
	"times of a ban": "ip,start,end\n203.0.113.7,2026-11-02,2026-11-09\n198.51.100.0/24,1,2\n" +
		"ip,start,end\n2001:db8:bad::/48,,",
	"quoted tabs": "\"seen\"\t\"ip\"\n\"2026-01-02\"\t\"203.0.113.7\"\n" +
		"\"2026-01-03\"\t\"198.51.100.0/24\"\n\"\"\t\"2001:db8:bad::/48\"",
	"JSON lines": `{"ip": "203.0.113.7", "by": "192.0.2.1", "tags": ["a"]}` + "\n" +
		`{"end": "198.51.100.255", "start": "198.51.100.0"}` + "\n" +
		`{"prefix": 48, "network": "2001:db8:bad::"}` + "\n" + `{"type": "metadata", "records": 3}`,
}

func TestListsAsPeopleSaveThem(t *testing.T) {
	for name, list := range lists {
		if got, err := read(list); err != nil || got != "198.51.100.0/24 203.0.113.7 2001:db8:bad::/48" {
			t.Errorf("%s: %s, %v", name, got, err)
		}
	}
}

func TestEntries(t *testing.T) {
	const remarksLikeHosts = "10.0.0.1\t1.0.0.10.static.example\n10.0.0.2 ; 120.0.6099.109\n127.0.0.1 ; localhost"
	for list, want := range map[string]string{
		"010.010.010.010":                               "10.10.10.10",
		"10.0.0.1-10.0.0.6":                             "10.0.0.1 10.0.0.2/31 10.0.0.4/31 10.0.0.6",
		"first ip,last ip\n10.0.0.1,10.0.0.3":           "10.0.0.1 10.0.0.2/31",
		"bits,end,start\n24,10.0.0.2,10.0.0.1":          "10.0.0.1 10.0.0.2",
		"Start End\n10.0.0.1 10.0.0.3":                  "10.0.0.1 10.0.0.2/31",
		"10.0.1.0,10.0.3.255,XX":                        "10.0.1.0/24 10.0.2.0/23",
		"224.0.0.0/3":                                   "224.0.0.0/3",
		"240.0.0.0 255.255.255.255":                     "240.0.0.0/4",
		"ip,netmask\n224.0.0.0,240.0.0.0":               "224.0.0.0/4",
		"10.0.0.0\t24\n10.0.0.1\t24":                    "10.0.0.0 10.0.0.1",
		"10.0.0.4\t30":                                  "10.0.0.4",
		"Network,Broadcast\n10.0.0.0,10.0.0.255":        "10.0.0.0/24",
		"10.0.0.0/24 # parent: 10.0.0.0-10.255.255.255": "10.0.0.0/24",
		"10.0.0.1 ; \"a\n10.0.0.2\n10.0.0.4 ; b\"":      "10.0.0.1 10.0.0.2 10.0.0.4",
		"2026;10.0.0.1\n;10.0.0.2\n; the end":           "10.0.0.1 10.0.0.2",
		"127.0.0.1\n127.0.0.0/8 loopback\n::1\t3":       "127.0.0.0/8 127.0.0.1 ::1",
		remarksLikeHosts:                                "10.0.0.1 10.0.0.2 127.0.0.1",
	} {
		if got, err := read(list); err != nil || got != want {
			t.Errorf("%q: %s, %v", list, got, err)
		}
	}
}

func TestBadLineIsRefusedWithItsCause(t *testing.T) {
	for cause, lines := range map[string][]string{
		"not an address": {
			"203.0.113.300", "203.0.113", "10.0.*.*", "10.0.0.0/33", "10.0.0.0/0.0.0.255", "10.0.0.0/0.0.0.0",
			"2001:db8:bad/48", "185220101104;x", "ads.example", "user:7", "allow 10.0.0.1", "<html>",
			`{"ip": "none", "by": "10.0.0.1"}`,
		},
		"may be a range": {
			"192.0.2.1 - 50", "192.0.2.1-50", "192.0.2.1 to 2.50", "192.0.2.9-192.0.2.1", "192.0.2.1-::1",
			"2001:db8::1 - ffff", "192.0.2.1 - 192.0.2.300",
		},
		"several addresses": {
			"10.0.0.1;10.0.0.9", "10.0.0.1 10.0.0.9", "10.0.0.0/24,10.0.1.0/24", "10.0.0.0 0.0.0.255",
			"10.0.0.0,10.0.0.300", "10.0.0.0,10.0.0.255,10.0.9.9",
		},
		"hosts file":       {"127.0.0.1 ads.example", "0.0.0.0\tads.example", "::1 localhost"},
		"cut short":        {"192.0.2.77/2", "192.0.2.77 /3", "2001:db8:bad::/4", "2001:db8::1/12"},
		"one whole object": {`{"cidr": "10.0.0`, "{"},
		"has a port":       {"10.0.0.1:80"},
		"not text":         {"\x1f\x8b\x08\x00.a", "1\x000\x00.\x00"},
		"server's error":   {`{"error": "slow down", "ip": "10.0.0.1"}`},
		"with a label":     {"10.0.0.1 in:10.0.0.0-10.0.0.9"},
		"network's size":   {"10.0.0.0 24", "10.0.0.128,25", "10.0.8.0|2048", `{"ip": "10.0.0.0", "len": 24}`},
	} {
		for _, line := range lines {
			for number, list := range map[int]string{1: line + "\n10.0.0.1", 3: "10.0.0.1\r\n# x\r\n" + line} {
				start := strings.TrimSuffix(fmt.Sprintf("line %d: %q", number, line), `"`)
				got, err := read(list)
				if err == nil || !strings.HasPrefix(err.Error(), start) || !strings.Contains(err.Error(), cause) {
					t.Errorf("%q: got %q, %v", list, got, err)
				}
			}
		}
	}
}

func TestListThatWouldBeHalfReadIsRefused(t *testing.T) {
	for list, want := range map[string]string{
		"10.0.0.1\nTotal": `line 2: "Total": it is not an address`,
		"Not found":       `line 1: "Not found": no address`,
		strings.Repeat("word\n", 11) + "10.0.0.1":         `line 11: "word"`,
		"10.0.0.1,32\n10.0.1.0,24":                        `line 2: "10.0.1.0,24": the number may be`,
		"Netz;Maske\n10.0.0.0;24":                         "network's size",
		"IP;IP bis\n10.0.0.4;10.0.0.90":                   "several addresses",
		"ip,bits\n10.0.0.0,24\n10.0.1.0,":                 "cut short",
		"start,end\n10.0.1.0":                             "cut short",
		"ticket,ip\n#1,10.0.0.1\n2,10.0.0.2":              "a comment or a row",
		"ip,note\n10.0.0.1,\"open":                        "not closed",
		"start,end\n10.0.0.1,50":                          `line 2: "10.0.0.1,50": it may be a range`,
		"IP list\n10.0.0.1 10.0.0.9":                      "several addresses",
		"ip,note\n10.0.0.1 10.0.0.9,x":                    "several addresses",
		"source,target\n10.0.0.1,10.0.0.9":                "several addresses",
		"10.0.0.1,a\nb,10.0.0.9":                          "column 1, where the first entry was",
		"ip,by\nunknown,10.0.0.9":                         "not an address",
		"start,end\n,10.0.0.9":                            "not an address",
		"ip,note\n10.0.0.1,\"a\n10.0.0.2,\"b\n10.0.0.3,c": "line 2: ",
		"10.0.0.1\n" + strings.Repeat("x", 100_000):       "line 2: longer",
	} {
		if got, err := read(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80q: got %q, %v", list, got, err)
		}
	}
	for _, list := range []string{"10.0.0.1\n10.0.0.2", `["10.0.0.1"]`} {
		cut := io.MultiReader(strings.NewReader(list), iotest.ErrReader(io.ErrUnexpectedEOF))
		if _, err := Parse(cut); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%q: %v", list, err)
		}
	}
}

func TestSkippedTitlesAreReported(t *testing.T) {
	l, err := Parse(strings.NewReader("This week\n\nip,why\n10.0.0.1,x"))
	if got := fmt.Sprint(l.Titles); err != nil || got != `[line 1: "This week" line 3: "ip,why"]` {
		t.Error(got, err)
	}
}

func TestOversizedListIsRefused(t *testing.T) {
	const maxEntries, maxBytes = 3, 100
	for list, want := range map[string]error{
		strings.Repeat("::1\n", maxEntries):           nil,
		strings.Repeat("::1\n", maxEntries+1):         ErrTooLarge,
		`["::1", "::2", "::3", "::4"]`:                ErrTooLarge,
		`["::1"]` + strings.Repeat(" ", maxBytes):     ErrTooLarge,
		"allow ::1; allow ::2; allow ::3; allow ::4;": ErrTooLarge,
		"::1-::6":                        ErrTooLarge,
		strings.Repeat("\n", maxBytes):   nil,
		strings.Repeat("\n", maxBytes+1): ErrTooLarge,
	} {
		if _, err := parse(strings.NewReader(list), maxEntries, maxBytes); !errors.Is(err, want) {
			t.Errorf("%q: %v", list, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seeds := range []map[string]string{lists, publishedLists} {
		for _, list := range seeds {
			f.Add(list)
		}
	}
	f.Fuzz(func(t *testing.T, list string) {
		_, _ = ipset.FromChunks([]string{list}) // must not panic
		l, err := Parse(strings.NewReader(list))
		if err != nil {
			return
		}
		stored, err := ipset.FromChunks(ipset.NewSet(slices.Clone(l.Networks)).Chunks())
		for _, network := range l.Networks {
			again, _ := ipset.ParseNetwork(ipset.Format(network))
			if entry, _ := stored.Covering(network); err != nil || entry != network || again != network {
				t.Fatalf("%v came back as %v and %v: %v", network, entry, again, err)
			}
		}
	})
}
