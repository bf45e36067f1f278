package middleware

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestProxyThatIsNotListedIsLimitedButNeverBanned(t *testing.T) {
	const limited, banned = http.StatusTooManyRequests, http.StatusForbidden
	for name, c := range map[string]struct {
		peer, header, sent string
		want               int
	}{
		"private":                   {"10.0.0.2:1", "X-Forwarded-For", "203.0.113.9", limited},
		"loopback":                  {"[::1]:1", "Forwarded", "for=203.0.113.9", limited},
		"behind one that is listed": {"192.168.0.1:1", "X-Forwarded-For", "203.0.113.9, 10.0.0.2", limited},
		"a private client":          {"10.0.0.2:1", "Accept", "*/*", banned},
		"one behind a listed proxy": {"192.168.0.1:1", "X-Forwarded-For", "10.0.0.2", banned},
		"a public client that lies": {"198.51.100.4:1", "X-Forwarded-For", "203.0.113.9", banned},
	} {
		opts := Options{TrustedProxies: []string{"192.168.0.1"}, AutoBan: blacklist.AutoBan{Strikes: 1}}
		inBubble(t, opts, func(a app) {
			a.route(a.StrikeOn(http.StatusOK), a.PerIP("site", one...))
			var response *httptest.ResponseRecorder
			for i := range 5 {
				request := httptest.NewRequest(http.MethodGet, "/", nil)
				request.RemoteAddr = c.peer
				if i%2 == 0 { // its health checks have no header
					request.Header.Set(c.header, c.sent)
				}
				response = httptest.NewRecorder()
				a.router.ServeHTTP(response, request)
			}
			if response.Code != c.want {
				t.Errorf("%s: got %d, want %d", name, response.Code, c.want)
			}
		})
	}
}

func TestProxyIsNotShutOutByAnInstanceThatSawOnlyItsHealthChecks(t *testing.T) {
	setUp := func(a app) { a.route(a.PerIP("site", one...)) }
	onTwoInstances(t, Options{AutoBan: blacklist.AutoBan{Strikes: 1}}, setUp, func(a, b app, _ *testutil.Link) {
		b.expect("ip=10.0.0.2 ip=10.0.0.2", "200 429")
		time.Sleep(time.Second)
		a.expect("ip=10.0.0.2", "403")
		request, response := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		request.RemoteAddr = "10.0.0.2:1"
		request.Header["X-Forwarded-For"] = []string{"203.0.113.9"}
		a.router.ServeHTTP(response, request)
		if response.Code != http.StatusTooManyRequests {
			t.Errorf("its client got %d", response.Code)
		}
	})
}
