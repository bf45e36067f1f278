package middleware

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/gaissmai/bart"
	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/ipset"
)

const maxHops = 32

// nat64 is where translators put IPv4 clients, who would otherwise share one /64.
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

var validHeader = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// clients works out a request's address. It reads a forwarding header from the
// right, where trusted proxies wrote, and stops at the first address that is
// not theirs: all that a client can forge lies to the left of it.
type clients struct {
	proxies    bart.Lite
	trustUnix  bool
	header     string
	ipv6Prefix int
	log        *slog.Logger

	warnProxy, warnUnknown sync.Once
}

func newClients(opts Options, log *slog.Logger) (*clients, error) {
	cl := &clients{
		header:     http.CanonicalHeaderKey(cmp.Or(opts.ProxyHeader, "X-Forwarded-For")),
		ipv6Prefix: cmp.Or(opts.IPv6Prefix, 64),
		log:        log,
	}
	switch {
	case cl.ipv6Prefix < 1 || cl.ipv6Prefix > 128:
		return nil, fmt.Errorf("option IPv6Prefix %d: must be between 1 and 128", cl.ipv6Prefix)
	case !validHeader.MatchString(cl.header):
		return nil, fmt.Errorf("option ProxyHeader %q is not a header name", opts.ProxyHeader)
	case opts.ProxyHeader != "" && len(opts.TrustedProxies) == 0:
		return nil, fmt.Errorf("option ProxyHeader %q counts only from TrustedProxies, which is empty", opts.ProxyHeader)
	}
	for _, entry := range opts.TrustedProxies {
		if entry = strings.TrimSpace(entry); entry == "unix" {
			cl.trustUnix = true
			continue
		}
		network, err := ipset.ParseNetwork(entry)
		if err != nil {
			return nil, fmt.Errorf("option TrustedProxies: %w", err)
		}
		if network.Bits() == 0 {
			return nil, fmt.Errorf("option TrustedProxies: %q would let every client choose its own address", entry)
		}
		cl.proxies.Insert(network)
	}
	return cl, nil
}

// ClientIP returns the caller's address as the Guard sees it. It is not valid
// for a peer without one, on a Unix socket. All such requests share one
// bucket, and no ban falls on them.
func (g *Guard) ClientIP(c *gin.Context) netip.Addr { return g.clients.address(c.Request) }

func (cl *clients) address(r *http.Request) netip.Addr {
	addr := parseHop(r.RemoteAddr)
	if addr.IsValid() && cl.proxies.Contains(addr) || !addr.IsValid() && cl.trustUnix {
		addr = cl.forwarded(addr, r.Header[cl.header])
	} else if len(r.Header[cl.header]) > 0 && (addr.IsPrivate() || addr.IsLoopback()) {
		cl.warnProxy.Do(func() {
			cl.log.Warn("ginshield: ignoring a forwarding header from a private address; if that is your proxy, add it to TrustedProxies",
				"header", cl.header, "peer", addr.String())
		})
	}
	if !addr.IsValid() {
		cl.warnUnknown.Do(func() {
			cl.log.Warn(`ginshield: requests without a client address share one bucket; behind a Unix socket, add "unix" to TrustedProxies`)
		})
	}
	return addr
}

// forwarded returns the nearest hop that is not a trusted proxy. At an entry
// that is no address it stops, and the proxy that wrote it counts as the client.
func (cl *clients) forwarded(addr netip.Addr, lines []string) netip.Addr {
	hops := 0
	for _, line := range slices.Backward(lines) {
		for line != "" {
			if hops++; hops > maxHops {
				return addr
			}
			var entry string
			line, entry = cutLast(line, ',')
			if entry == "" {
				continue
			}
			if cl.header == "Forwarded" {
				entry = forwardedFor(entry)
			}
			hop := parseHop(entry)
			if !hop.IsValid() {
				return addr
			}
			if addr = hop; !cl.proxies.Contains(addr) {
				return addr
			}
		}
	}
	return addr
}

// cutLast cuts at the last separator outside quotes. A quoted value, such as a
// host that the client chose, may hold separators and a "for" of its own.
func cutLast(text string, separator byte) (rest, last string) {
	quoted := false
	for i := len(text) - 1; i >= 0; i-- {
		if text[i] == '"' && (i-len(strings.TrimRight(text[:i], `\`)))%2 == 0 {
			quoted = !quoted
		} else if text[i] == separator && !quoted {
			return text[:i], strings.TrimSpace(text[i+1:])
		}
	}
	return "", strings.TrimSpace(text)
}

// forwardedFor returns the "for" parameter of one RFC 7239 element.
func forwardedFor(element string) string {
	for element != "" {
		var pair string
		element, pair = cutLast(element, ';')
		if name, value, _ := strings.Cut(pair, "="); strings.EqualFold(name, "for") {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

// parseHop reads an address with or without brackets, port or zone.
func parseHop(text string) netip.Addr {
	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		text, _, _ = strings.Cut(inner, "]")
	} else if colon := strings.IndexByte(text, ':'); colon >= 0 && colon == strings.LastIndexByte(text, ':') {
		text = text[:colon]
	}
	addr, _ := netip.ParseAddr(text) // the zero Addr says that it is none
	if addr.Is6() {
		if addr = addr.Unmap().WithZone(""); nat64.Contains(addr) {
			raw := addr.As16()
			addr = netip.AddrFrom4([4]byte(raw[12:]))
		}
	}
	return addr
}

// network returns the addresses that count as one client.
func (cl *clients) network(addr netip.Addr) netip.Prefix {
	if addr.Is6() {
		return netip.PrefixFrom(addr, cl.ipv6Prefix).Masked()
	}
	return netip.PrefixFrom(addr, addr.BitLen())
}

// offender returns whom a strike from addr falls on: nobody, if a ban would hit a trusted proxy.
func (cl *clients) offender(addr netip.Addr) blacklist.Subject {
	network := cl.network(addr)
	if !addr.IsValid() || cl.proxies.OverlapsPrefix(network) {
		return blacklist.Subject{}
	}
	return blacklist.Network(network)
}
