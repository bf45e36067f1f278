package identity

import (
	"bytes"
	"log/slog"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil"
)

func mustClients(opts Options, log *slog.Logger) *Clients {
	cl, err := NewClients(opts, log)
	if err != nil {
		panic(err)
	}
	return cl
}

func addressOf(opts Options, peer string, lines ...string) netip.Addr {
	cl := mustClients(opts, testutil.Quiet)
	return cl.Address(&http.Request{RemoteAddr: peer, Header: http.Header{cl.header: lines}})
}

func TestWhoIsCalling(t *testing.T) {
	proxied := Options{TrustedProxies: []string{"10.0.0.0/8"}}
	header := func(name string) Options { return Options{TrustedProxies: proxied.TrustedProxies, ProxyHeader: name} }
	oneMore := Options{TrustedProxies: proxied.TrustedProxies, TrustedHops: 1}
	const proxy = "10.0.0.2:1"
	for _, c := range []struct {
		opts       Options
		peer, sent string // several header lines are joined by newlines
		want       string
	}{
		{Options{}, "198.51.100.4:1", "203.0.113.9", "198.51.100.4"},
		{proxied, "198.51.100.4:1", "203.0.113.9", "198.51.100.4"},
		{proxied, "[::ffff:10.0.0.2]:1", "203.0.113.9", "203.0.113.9"},
		{proxied, proxy, "192.0.2.1, 203.0.113.9, 10.0.0.7", "203.0.113.9"},
		{proxied, proxy, "192.0.2.1\n203.0.113.9,\n10.0.0.7", "203.0.113.9"},
		{proxied, proxy, "203.0.113.9:4711", "203.0.113.9"},
		{proxied, proxy, "[2001:db8::1]:443", "2001:db8::1"},
		{proxied, proxy, "2001:DB8:0:0::1", "2001:db8::1"},
		{proxied, proxy, "fe80::1%eth0", "fe80::1"},
		{proxied, proxy, "::ffff:203.0.113.9", "203.0.113.9"},
		{proxied, proxy, strings.Repeat("junk", 1<<18) + ", 203.0.113.9", "203.0.113.9"},
		{proxied, proxy, "192.0.2.1, unknown, 10.0.0.7", "10.0.0.7"},
		{proxied, proxy, "", "10.0.0.2"},
		{header("Forwarded"), proxy, `for=192.0.2.1, proto=https;For="[2001:db8::1]:443", for=10.0.0.7`, "2001:db8::1"},
		{header("Forwarded"), proxy, `for="192.0.2.1, host="x;for=192.0.2.1";for=203.0.113.9`, "203.0.113.9"},
		{header("Forwarded"), proxy, `for=203.0.113.9;host="x\",for=192.0.2.1;y\\"`, "203.0.113.9"},
		{header("Forwarded"), proxy, `for=203.0.113.9;host=` + strings.Repeat("x", 9000), "203.0.113.9"},
		{Options{}, "[64:ff9b::192.0.2.50]:1", "", "192.0.2.50"},
		{header("cf-connecting-ip"), proxy, "203.0.113.9", "203.0.113.9"},
		{header("CloudFront-Viewer-Address"), proxy, "2001:db8:1:2:3:4:5:6:46532", "2001:db8:1:2:3:4:5:6"},
		{header("CloudFront-Viewer-Address"), proxy, "2001:db8::1:443", "2001:db8::1"},
		{header("CloudFront-Viewer-Address"), proxy, "[2001:db8::1]:443", "2001:db8::1"},
		{header("CloudFront-Viewer-Address"), proxy, "203.0.113.9:46532", "203.0.113.9"},
		{oneMore, proxy, "203.0.113.9, 198.51.100.1", "203.0.113.9"},
		{oneMore, proxy, "192.0.2.1, 10.0.0.9, 203.0.113.9,198.51.100.1, 10.0.0.7", "203.0.113.9"},
		{oneMore, proxy, "203.0.113.9, 10.0.0.7, 198.51.100.1", "203.0.113.9"},
		{oneMore, proxy, "198.51.100.1", "198.51.100.1"},
		{oneMore, "198.51.100.4:1", "203.0.113.9, 198.51.100.1", "198.51.100.4"},
		{Options{TrustedProxies: []string{"unix"}}, "@", "192.0.2.1, 203.0.113.9", "203.0.113.9"},
		{proxied, "@", "203.0.113.9", "invalid IP"},
	} {
		if got := addressOf(c.opts, c.peer, strings.Split(c.sent, "\n")...); got.String() != c.want {
			t.Errorf("peer %s sends %.80q: got %v, want %s", c.peer, c.sent, got, c.want)
		}
	}
}

func TestRecipesHoldWhereverTheProxyConnectsFrom(t *testing.T) {
	cloudFront := Options{TrustedProxies: []string{"10.0.1.0/24"}, ProxyHeader: "CloudFront-Viewer-Address"}
	cloudflare := Options{
		TrustedProxies: []string{"173.245.48.0/20", "127.0.0.1", "::1"},
		ProxyHeader:    "CF-Connecting-IP",
	}
	for name, c := range map[string]struct {
		opts                    Options
		peer, own, forwardedFor string
	}{
		"CloudFront, from outside": {
			cloudFront, "10.0.1.5:1", "203.0.113.7:4711", "198.51.100.66, 203.0.113.7, 130.176.0.1",
		},
		"CloudFront, in the subnet": {
			cloudFront, "10.0.1.5:1", "203.0.113.7:4711", "198.51.100.66, 203.0.113.7, 10.0.1.99",
		},
		"Cloudflare, from its ranges":  {cloudflare, "173.245.48.1:1", "203.0.113.7", "198.51.100.66, 203.0.113.7"},
		"Cloudflare, through a tunnel": {cloudflare, "[::1]:1", "203.0.113.7", "198.51.100.66, 203.0.113.7"},
	} {
		request := &http.Request{RemoteAddr: c.peer, Header: http.Header{"X-Forwarded-For": {c.forwardedFor}}}
		request.Header.Set(c.opts.ProxyHeader, c.own)
		if got := mustClients(c.opts, testutil.Quiet).Address(request); got.String() != "203.0.113.7" {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func FuzzClientCannotChooseItsAddress(f *testing.F) {
	f.Add(`192.0.2.1, 10.0.0.9`)
	f.Add(`for="192.0.2.1`)
	f.Fuzz(func(t *testing.T, forged string) {
		for header, entry := range map[string]string{"X-Forwarded-For": "203.0.113.9", "Forwarded": "for=203.0.113.9"} {
			opts := Options{TrustedProxies: []string{"10.0.0.0/8"}, ProxyHeader: header}
			if got := addressOf(opts, "10.0.0.2:1", forged, forged+", "+entry); got.String() != "203.0.113.9" {
				t.Errorf("%s: got %v", header, got)
			}
			if got := addressOf(opts, forged, forged); got.Zone() != "" || got.Is4In6() {
				t.Errorf("%v is not plain", got)
			}
		}
	})
}

func TestMisconfiguredProxyIsLoggedOnce(t *testing.T) {
	sent := http.Header{"X-Forwarded-For": {"203.0.113.9"}}
	for name, c := range map[string]struct {
		peer          string
		first, others http.Header
		advice        string
	}{
		"private":                  {"192.168.0.2", sent, sent, "TrustedProxies"},
		"shared address space":     {"100.64.0.2", sent, sent, "TrustedProxies"},
		"link-local":               {"169.254.1.1", sent, sent, "TrustedProxies"},
		"another header":           {"192.168.0.2", http.Header{"X-Real-Ip": {"203.0.113.9"}}, nil, "TrustedProxies"},
		"trusted, and silent":      {"10.0.0.2", nil, nil, "ProxyHeader"},
		"public":                   {"198.51.100.4", sent, sent, ""},
		"trusted, checking health": {"10.0.0.2", sent, nil, ""},
	} {
		var log bytes.Buffer
		cl := mustClients(Options{TrustedProxies: []string{"10.0.0.0/8"}}, slog.New(slog.NewTextHandler(&log, nil)))
		cl.Address(&http.Request{RemoteAddr: "10.0.0.3:1", Header: sent})
		cl.Address(&http.Request{RemoteAddr: c.peer + ":1", Header: c.first})
		for range 100 {
			cl.Address(&http.Request{RemoteAddr: c.peer + ":1", Header: c.others})
		}
		got := log.String()
		advisedOnce := strings.Count(got, c.advice) == 1 && strings.Contains(got, c.peer)
		if c.advice == "" && got != "" || c.advice != "" && !advisedOnce {
			t.Errorf("%s: logged %q", name, got)
		}
	}
}
