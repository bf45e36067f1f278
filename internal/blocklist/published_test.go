package blocklist

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

const torRelay = "ExitNode 0000000000000000000000000000000000000001\n" +
	"Published 2026-03-11 13:07:19\nLastStatus 2026-03-12 08:00:00\n"

// All of these ban the same three subjects.
var publishedLists = map[string]string{
	"crawler": `{"creationTime": "2026-08-21T14:45:42", "prefixes": [{"ipv4Prefix": "203.0.113.7/32"}, ` +
		`{"ipv4Prefix": "198.51.100.0/24"}, {"ipv6Prefix": "2001:db8:bad::/48"}]}`,
	"AWS": `{"syncToken": "1", "prefixes": [` +
		`{"ip_prefix": "203.0.113.7/32", "region": "eu", "network_border_group": "eu"}, ` +
		`{"ip_prefix": "198.51.100.0/24"}],
		"ipv6_prefixes": [{"ipv6_prefix": "2001:db8:bad::/48", "service": "S3"}]}`,
	"Azure": `{"changeNumber": 3, "values": [{"name": "A", "properties": {"region": "", "regionId": 0, ` +
		`"addressPrefixes": ["203.0.113.7/32"], "networkFeatures": ["API"]}},
		{"name": "B", "properties": {"addressPrefixes": ["198.51.100.0/24", "2001:db8:bad::/48"], ` +
		`"networkFeatures": null}}]}`,
	"Oracle": `{"last_updated_timestamp": "2026-01-02T03:04:05.6", ` +
		`"regions": [{"region": "a", "cidrs": [{"cidr": "203.0.113.7/32", "tags": ["OCI"]}]},
		{"region": "b", "cidrs": [{"cidr": "198.51.100.0/24", "tags": []}], ` +
		`"ipv6_cidrs": [{"cidr": "2001:db8:bad::/48"}]}]}`,
	"Cloudflare": `{"result": {"ipv4_cidrs": ["203.0.113.7/32", "198.51.100.0/24"], ` +
		`"ipv6_cidrs": ["2001:db8:bad::/48"], "etag": "a1"}, "success": true, "errors": [], "messages": []}`,
	"Fastly": `{"addresses": ["203.0.113.7/32", "198.51.100.0/24"], "ipv6_addresses": ["2001:db8:bad::/48"]}`,
	"GitHub": `{"verifiable_password_authentication": true, "ssh_keys": ["ssh-ed25519 AAAA"], ` +
		`"hooks": ["203.0.113.7/32"], "web": ["198.51.100.0/24", "2001:db8:bad::/48"],
		"domains": {"website": ["*.git.example"], ` +
		`"artifact_attestations": {"trust_domain": "", "services": ["a.example"]}}}`,
	"array": `["203.0.113.7", "198.51.100.0-198.51.100.255", null, "2001:db8:bad::/48"]`,
	"rows": `[{"ipAddress": "203.0.113.7", "score": 100, "by": "192.0.2.1", ` +
		`"city": "Whitehorse", "whitelisted": false},
		{"end": "198.51.100.255", "start": "198.51.100.0"}, {"network": "2001:db8:bad::", "bits": 48}]`,
	"metadata": `{"source": "192.0.2.1", "meta": {"host": "192.0.2.1"}, "allow": [], "notes": ["from 192.0.2.1"], ` +
		`"ips": ["203.0.113.7", "198.51.100.0/24", "2001:db8:bad::/48"]}`,
	"one long line": `{"ips": [` + strings.Repeat(`"203.0.113.7",`, 5000) + `"198.51.100.0/24", "2001:db8:bad::/48"]}`,
	"nginx": "# scrapers\ndeny 203.0.113.7;    # forms\nallow 192.0.2.1;\n" +
		"deny 198.51.100.0/24;\ndeny 2001:db8:bad::/48;\n",
	"nginx, a line": "location / { allow\t192.0.2.1; deny 203.0.113.7;deny '198.51.100.0/24' ; " +
		"deny 2001:db8:bad::/48; allow all; } # deny 192.0.2.1;",
	"nginx, blocks": `user www;
		server {
			listen 192.0.2.1:80;
			add_header X-Frame-Options deny;
			location /a { return 200 "; deny 192.0.2.1; #"; deny 203.0.113.7; deny unix:; }
			allow
				192.0.2.1;
			deny # it's 192.0.2.1
				198.51.100.0/24;
			deny 2001:db8:bad::/48;
		}`,
}

func TestPublishedLists(t *testing.T) {
	for name, list := range publishedLists {
		forms := []string{list, "\ufeff\r\n" + strings.ReplaceAll(list, "\n", "\r\n") + "\r\n"}
		var compact, indented bytes.Buffer
		if json.Compact(&compact, []byte(list)) == nil && json.Indent(&indented, []byte(list), "", "  ") == nil {
			forms = append(forms, compact.String(), indented.String())
		}
		for _, form := range forms {
			if got, err := read(form); err != nil || got != "198.51.100.0/24 203.0.113.7 2001:db8:bad::/48" {
				t.Errorf("%s, as %.40q: %s, %v", name, form, got, err)
			}
		}
	}
}

func TestPublishedEntries(t *testing.T) {
	const exits = torRelay + "ExitAddress 203.0.113.7 2026-03-12 08:10:51\n" +
		torRelay + "ExitAddress 198.51.100.200 2026-03-12 13:20:00\nExitAddress 198.51.100.201 2026-03-12 14:20:00\n"
	const ranges = "203.0.113.7,203.0.113.20,Example Hosting,https://hosting.example/\n" +
		"198.51.100.0,198.51.100.255,Example Cloud,https://cloud.example/\n" +
		"203.0.113.100,203.0.113.131,Example Racks,https://racks.example/\n"
	for _, c := range []struct{ list, want string }{
		{exits, "198.51.100.200 198.51.100.201 203.0.113.7"},
		{"@type tordnsel 1.0\nDownloaded 2026-03-12 15:02:00\n" + exits, "198.51.100.200 198.51.100.201 203.0.113.7"},
		{ranges, "198.51.100.0/24 203.0.113.7 203.0.113.8/29 203.0.113.16/30 203.0.113.20 " +
			"203.0.113.100/30 203.0.113.104/29 203.0.113.112/28 203.0.113.128/30"},
		{`"2001:db8::1","2001:db8::3","Racks, Inc. #2"`, "2001:db8::1 2001:db8::2/127"},
		{"10.0.255.0\t10.1.0.3\tXX", "10.0.255.0/24 10.1.0.0/30"},
		{`{"tags": ["a"], "ip": "203.0.113.7", "by": "[2001:db8::1]:80"}`, "203.0.113.7"},
		{"probe for {id};203.0.113.7;", "203.0.113.7"},
		{strings.Repeat(`{"src": "203.0.113.7", "dns": ["192.0.2.1"]}`+"\n", 2), "203.0.113.7"},
	} {
		got, err := read(c.list)
		if err != nil || !sameWords(got, c.want) {
			t.Errorf("%q: %s, %v", c.list, got, err)
		}
	}
}

func sameWords(a, b string) bool {
	return slices.Equal(slices.Sorted(strings.FieldsSeq(a)), slices.Sorted(strings.FieldsSeq(b)))
}

func TestDoubtfulPublishedListIsRefused(t *testing.T) {
	for _, c := range []struct{ list, want string }{
		{"deny 203.0.113.7;\ndeny all;", `line 2: "deny all;": it would ban everyone`},
		{"deny ::/0;", "ban everyone"},
		{
			"allow 192.0.2.1;\ndeny 192.0.2.0/24;",
			`line 2: "deny 192.0.2.0/24;": it would ban an address that an earlier line allows`,
		},
		{"allow 192.0.2.1;", "no deny directive"},
		{"allow\n192.0.2.1;", "to allow"},
		{"deny\t203.0.113.7\nallow\t192.0.2.1", `line 2: "allow\t192.0.2.1": it may name addresses to allow`},
		{"deny 203.0.113.7;\ndeny 198.51.100.2", `line 2: "deny 198.51.100.2": a directive must end`},
		{"deny 203.0.113.7;\nroot /srv\ndeny 198.51.100.2;", "does not end in a semicolon"},
		{"deny 203.0.113.7;\ndeny 192.0.2.1 192.0.2.9;", "take one address"},
		{"deny 203.0.113.7;\nreturn 200 \"\ndeny 192.0.2.1;\n\";", "quote is not closed"},
		{"deny 203.0.113.300;", "not an address"},
		{"geo $ours { default 0;\n192.0.2.1 1; }", "in no deny directive"},

		{torRelay + "192.0.2.1", `line 4: "192.0.2.1": the list began as Tor's`},
		{torRelay + "ExitAddress 203.0.113", "not an address"},

		{"192.0.2.1,203.0.113.7,ssh", "several addresses"},
		{"192.0.2.9,192.0.2.1,ssh", "several addresses"},
		{"192.0.2.1,192.0.2.9,443", "several addresses"},
		{"192.0.2.1 192.0.2.9 ssh", "several addresses"},
		{"source,target,service\n192.0.2.1,192.0.2.9,ssh", "several addresses"},
		{"192.0.2.1,192.0.2.9,ssh\n192.0.2.4,192.0.2.9,ssh", "several addresses"},

		{"{\n\"ips\": [\n\"203.0.113.7\",\n\"203.0.113\"]}", `line 4: "203.0.113": in .ips[]: it is not an address`},
		{`[{"ip": "203.0.113.7"}, {"ip": "none", "by": "192.0.2.1"}]`, "not an address"},
		{`{"deny": ["203.0.113.7"], "allow": ["192.0.2.1"]}`, "in .allow[]: it may name addresses to allow"},
		{`{"excluded": {"prefixes": [{"cidr": "192.0.2.0/24"}]}}`, "to allow"},
		{`[{"cidr": "192.0.2.0/24", "except": ["192.0.2.1"]}]`, "to allow"},
		{`[{"ips": ["192.0.2.1"], "action": "ALLOW"}]`, "to allow"},
		{`[{"name": "Office allowlist", "ips": ["192.0.2.1"]}]`, "to allow"},
		{`[{"ip": "192.0.2.1", "isWhitelisted": true}]`, "to allow"},
		{`[{"ip": "192.0.2.1", "banned": false}]`, "to allow"},
		{`{"meta": {"ips": ["192.0.2.1"]}, "data": []}`, "in .meta.ips[]"},
		{`{"error": "slow down", "ips": ["192.0.2.1"]}`, "server's error"},
		{`{"source": "192.0.2.1", "prefixes": []}`, "none of its arrays"},
		{"203.0.113.7,deny\n192.0.2.1,Allow", "to allow"},
		{`{"ip": "192.0.2.1", "action": "allow"}`, "to allow"},
		{`{"allowed_ip": "192.0.2.1"}`, "to allow"},
		{`{"ips": [], "mirrors": ["192.0.2.1"]}`, "in .mirrors[]: its name does not say"},
		{`[{"gateway": "192.0.2.1", "cidrs": ["198.51.100.0/24"]}]`, "its name does not say"},
		{`[["192.0.2.1", "192.0.2.9"]]`, "its name does not say"},
		{
			`{"theirs": {"ips": ["203.0.113.7"]}, "ours": {"ips": ["192.0.2.1"]}}`,
			"the entries before it are in .theirs.ips[]",
		},
		{`{"ip": "192.0.2.1", "prefixes": ["198.51.100.0/24"]}`, "in no array"},
		{"{\n\"203.0.113.7\": 3}", "not the members of an object"},
		{`[{"ip": "198.51.100.0", "len": 24}]`, "network's size"},
		{"{\n\"prefixes\": []}", "none of its arrays"},
		{"{\"ips\": [\n\"203.0.113.7\",", `line 2: "\"203.0.113.7\",": JSON must be`},
		{"[\"203.0.113.7\"]\n192.0.2.1", "line 2: "},
		{"Ranges\n" + `{"source": "192.0.2.1", "ips": ["203.0.113.7"]}`, "one whole document and nothing else"},
		{strings.Repeat("[", 1000) + strings.Repeat("]", 1000), "nested too deeply"},
		{strings.Repeat("[", 100_000), "line 1: "},
	} {
		if got, err := read(c.list); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.80q: got %q, %v", c.list, got, err)
		}
	}
}
