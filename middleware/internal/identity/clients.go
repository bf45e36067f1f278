// Package identity works out who is calling: a request's address behind any trusted proxies, and the id of its
// user. A client can choose neither.
//
// Start at Clients.Address in clients.go, which reads a forwarding header only if a trusted proxy sent it. hop.go
// parses the header's entries. unlisted.go remembers proxies that are missing from the options, so that no
// automatic ban falls on them, and warnings.go logs such mistakes. user.go finds a user's id in the value that
// authentication has stored.
package identity

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/gaissmai/bart"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/ipset"
)

const maxHops = 32

var validHeader = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// Options are the fields of middleware.Options that have the same names.
type Options struct {
	TrustedProxies []string
	ProxyHeader    string
	TrustedHops    int
	IPv6Prefix     int
}

// Clients works out a request's address. It reads a forwarding header from the right, where trusted proxies wrote,
// and stops at the first address that is not a trusted proxy's. All that a client can forge lies to the left of
// that address. Clients is safe for concurrent use.
type Clients struct {
	proxies     bart.Lite
	trustUnix   bool
	trustedHops int
	header      string
	ipv6Prefix  int
	warnings    proxyWarnings
	unlisted    unlistedProxies
}

// NewClients returns a Clients, or an error that names a bad option. Signs of a misconfigured proxy go to log.
func NewClients(opts Options, log *slog.Logger) (*Clients, error) {
	cl := &Clients{
		header:      http.CanonicalHeaderKey(cmp.Or(opts.ProxyHeader, "X-Forwarded-For")),
		ipv6Prefix:  cmp.Or(opts.IPv6Prefix, 64),
		trustedHops: opts.TrustedHops,
		unlisted:    newUnlistedProxies(),
	}
	cl.warnings.log = log
	cl.warnings.header = cl.header
	switch {
	case cl.ipv6Prefix < 1 || cl.ipv6Prefix > 128:
		return nil, fmt.Errorf("option IPv6Prefix %d: must be between 1 and 128", cl.ipv6Prefix)
	case !validHeader.MatchString(cl.header):
		return nil, fmt.Errorf("option ProxyHeader %q is not a header name", opts.ProxyHeader)
	case opts.ProxyHeader != "" && len(opts.TrustedProxies) == 0:
		return nil, fmt.Errorf(
			"option ProxyHeader %q counts only from TrustedProxies, which is empty", opts.ProxyHeader)
	case cl.trustedHops < 0 || cl.trustedHops >= maxHops:
		return nil, fmt.Errorf("option TrustedHops %d: must be between 0 and %d", cl.trustedHops, maxHops-1)
	case cl.trustedHops > 0 && len(opts.TrustedProxies) == 0:
		return nil, fmt.Errorf(
			"option TrustedHops %d counts only behind TrustedProxies, which is empty", cl.trustedHops)
	}
	for _, entry := range opts.TrustedProxies {
		entry = strings.TrimSpace(entry)
		if entry == "unix" {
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

// Proxies returns the networks of the trusted proxies.
func (cl *Clients) Proxies() []netip.Prefix { return slices.Collect(cl.proxies.All()) }

// Address returns the address of the request's client. It returns the zero Addr if the client has no address, as on
// a Unix socket without a trusted forwarding header.
func (cl *Clients) Address(r *http.Request) netip.Addr {
	addr := parseHop(r.RemoteAddr)
	lines := r.Header[cl.header]
	peerIsTrusted := addr.IsValid() && cl.proxies.Contains(addr) || !addr.IsValid() && cl.trustUnix
	if peerIsTrusted {
		cl.warnings.trustedPeer(addr, len(lines) > 0)
		addr = cl.forwarded(addr, lines)
	} else if len(r.Header) > 0 && isPrivate(addr) {
		if header := cl.forwardingHeader(r.Header); header != "" {
			cl.noteUnlisted(addr, header)
		}
	}
	if !addr.IsValid() {
		cl.warnings.clientWithoutAddress()
	}
	return addr
}

// forwarded reads the header's lines from the right, and returns the nearest hop that is neither a trusted proxy
// nor one of the trusted hops. It stops at an entry that is not an address, and then the proxy that wrote that
// entry counts as the client.
func (cl *Clients) forwarded(addr netip.Addr, lines []string) netip.Addr {
	hops, toSkip := 0, cl.trustedHops
	for linesLeft, line := range slices.Backward(lines) {
		for line != "" {
			hops++
			if hops > maxHops {
				return addr
			}
			var entry string
			line, entry = cutLast(line, ',')
			if entry == "" {
				continue
			}
			hop := hopIn(cl.header, entry)
			if !hop.IsValid() {
				return addr
			}
			addr = hop
			if cl.proxies.Contains(addr) {
				continue
			}
			toSkip--
			if toSkip >= 0 {
				continue
			}
			hasEarlierHops := line != "" || linesLeft > 0
			if hasEarlierHops && isPrivate(addr) {
				cl.noteUnlisted(addr, cl.header)
			}
			return addr
		}
	}
	return addr
}

// Network returns the addresses that count as one client with addr: its IPv6 network, or the IPv4 address alone.
func (cl *Clients) Network(addr netip.Addr) netip.Prefix {
	if addr.Is6() {
		return netip.PrefixFrom(addr, cl.ipv6Prefix).Masked()
	}
	return netip.PrefixFrom(addr, addr.BitLen())
}

// CheckOneClient fails for a network that holds several clients, each with buckets of its own.
func (cl *Clients) CheckOneClient(s blacklist.Subject) error {
	if n := s.Network(); n.IsValid() && n.Bits() < cl.Network(n.Addr()).Bits() {
		return fmt.Errorf("subject %v is more than one client", s)
	}
	return nil
}

// Offender returns the subject that a strike from addr falls on. It returns the zero Subject if addr is not valid,
// or if a ban of the subject would hit a proxy.
func (cl *Clients) Offender(addr netip.Addr) blacklist.Subject {
	network := cl.Network(addr)
	if !addr.IsValid() || cl.proxies.OverlapsPrefix(network) || cl.unlisted.has(network) {
		return blacklist.Subject{}
	}
	return blacklist.Network(network)
}
