package middleware

import (
	"fmt"
	"net/url"
	"testing"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestAmbiguousBansAreRefused(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		for _, list := range []string{
			"user:7, user:8", "user:7,8", "user:ann;bob", "user:7 8", "user:7 and User:8",
			"user:7\nuser:8", "user:7 192.0.2.1", `user"7", user"8"`,
		} {
			a.admin("POST", "/bans", fmt.Sprintf(`{"subject": %q}`, list), 400, "looks like a list")
			a.admin("DELETE", "/bans?subject="+url.QueryEscape(list), "", 400, "looks like a list")
		}
		for _, length := range []string{"d", "1M", "15ms"} {
			a.admin("POST", "/bans", fmt.Sprintf(`{"subject": "user:7", "duration": %q}`, length), 400, length)
		}
		for _, wide := range []string{"0.0.0.0/0", "128.0.0.0/1", "8.0.0.0/7", "::/0", "2000::/15", "::ffff:0:0/96"} {
			a.admin("POST", "/bans", fmt.Sprintf(`{"subject": %q}`, wide), 422, "allow_wide")
		}
		a.admin("GET", "/bans", "", 200, `"total":0`)
	})
}

func TestUnusualBansCanStillBeMadeAndLifted(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		for typed, want := range map[string]string{
			"user : 7 ": "user:7", "user:Ann Lee": "user:Ann Lee", `user"Lee, Ann"`: "user:Lee, Ann",
			"8.0.0.0 / 8": "8.0.0.0/8", "2001::/16": "2001::/16",
		} {
			a.admin("POST", "/bans", fmt.Sprintf(`{"subject": %q}`, typed), 201, `"`+want+`"`)
			a.admin("DELETE", "/bans?subject="+url.QueryEscape(want), "", 204, "")
		}
		a.admin("GET", "/bans", "", 200, `"total":0`)
		a.admin("POST", "/bans", `{"subject": "::/0", "allow_wide": true}`, 201, `"::/0"`)
		a.admin("DELETE", "/bans?subject=::/0", "", 204, "")

		must(a.Bans().Ban(t.Context(), blacklist.User("cn=ann,dc=example"), blacklist.Permanent, ""))
		a.admin("DELETE", "/bans?subject="+url.QueryEscape("user:cn=ann,dc=example"), "", 204, "")
		a.admin("GET", "/bans", "", 200, `"total":0`)
	})
}

func TestOnlyASearchTakesTheStartOfAnAddress(t *testing.T) {
	inBubble(t, Options{}, func(a app) {
		a.admin("POST", "/bans", `{"subject": "203.0.113.7"}`, 201, "")
		a.admin("POST", "/bans", `{"subject": "2001:db8:1::7"}`, 201, "")
		for start, network := range map[string]string{
			"203.0.113.": "203.0.113.0/24", "203.0.113": "203.0.113.0/24",
			"203.0": "203.0.0.0/16", "203.": "203.0.0.0/8",
			"2001:": "2001::/16", "2001:DB8": "2001:db8::/32", "2001:db8:1:0:0:0:0:": "2001:db8:1::/112",
		} {
			a.admin("GET", "/bans?subject="+url.QueryEscape(start), "", 200, `"total":1,"subject":"`+network)
			a.admin("POST", "/bans", fmt.Sprintf(`{"subject": %q}`, start), 400, "not an address")
			a.admin("DELETE", "/bans?subject="+url.QueryEscape(start), "", 400, "not an address")
		}
		for _, text := range []string{"203", ".", ":", "203..", "203.256.", "203.0.113.7.", "user:", "2001:db8::1:"} {
			a.admin("GET", "/bans?subject="+text, "", 400, `\"`+text+`\" is not an address`)
		}
	})
}

func TestWithoutRedisAChangeTellsWhatItDidHere(t *testing.T) {
	onTwoInstances(t, Options{}, func(app) {}, func(a, _ app, link *testutil.Link) {
		defer link.Freeze()()
		a.admin("POST", "/bans", `{"subject": "192.0.2.0/24"}`, 503, `"on_this_instance":{"subject":"192.0.2.0/24"`)
		a.admin("DELETE", "/bans?subject=192.0.2.1", "", 503,
			`"on_this_instance":{"still_banned_by":{"subject":"192.0.2.0/24"`)
		a.admin("DELETE", "/bans?subject=192.0.2.0/24", "", 503, `"on_this_instance":{}`)
		a.admin("POST", "/bans/import", "192.0.2.1", 503, "the change is made on this instance")
	})
}
