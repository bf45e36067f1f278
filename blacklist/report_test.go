package blacklist

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestDryRunReportsWhatTheImportThenDoes(t *testing.T) {
	t.Parallel()
	b := open(t, nil, Options{})
	must(b.Import(t.Context(), "drop", strings.NewReader("192.0.2.1\n192.0.2.2\n203.0.113.7")))
	const list = "ip,why\n203.0.113.7,a\n198.51.100.0/24,b\n198.51.100.0/25,inside b\n" +
		"2001:db8::/112,c\n2001:db8::1,inside c\n203.0.113.7,again"
	const want = `{Entries:5 Added:4 Removed:2 IPv4Addresses:257 IPv6Addresses:+65536 ` +
		`Skipped:[line 1: "ip,why"] Warnings:[]}`
	for _, dryRun := range []bool{true, false} {
		wantBanned(t, b, "192.0.2.1 198.51.100.1", "192.0.2.1")
		opts := ImportOptions{Source: "drop", DryRun: dryRun}
		report := must(b.ImportList(t.Context(), strings.NewReader(list), opts))
		if got := fmt.Sprintf("%+v", report); got != want {
			t.Error(got)
		}
	}
	wantBanned(t, b, "192.0.2.1 198.51.100.1", "198.51.100.1")
}

func TestImportWarnsOfOwnNetworksThatAreNotAllowlisted(t *testing.T) {
	t.Parallel()
	b := open(t, nil, Options{
		TrustedProxies: []netip.Prefix{netip.MustParsePrefix("203.0.113.8/30")},
		Allowlist:      []string{"192.168.0.0/16", "10.1.0.0/16"},
	})
	for list, want := range map[string][]string{
		"203.0.113.0/24": {"a trusted proxy"}, "203.0.113.9": {"a trusted proxy"}, "203.0.113.12": nil,
		"127.0.0.1": {"loopback"}, "::1": {"loopback"},
		"10.0.0.0/8": {"private addresses"}, "fd00::1": {"private addresses"},
		"192.168.0.0/16": nil, "10.1.2.3": nil, "0.0.0.0/0": {"a trusted proxy", "loopback", "private addresses"},
	} {
		got := must(b.ImportList(t.Context(), strings.NewReader(list), ImportOptions{Source: "drop"})).Warnings
		if len(got) != len(want) || len(b.Sources()[0].Warnings) != len(want) {
			t.Fatalf("%s: %q", list, got)
		}
		for i := range got {
			if !strings.Contains(got[i], want[i]+", as with its entry "+list) {
				t.Errorf("%s: %q", list, got)
			}
		}
	}
}
