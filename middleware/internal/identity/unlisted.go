package identity

import (
	"hash/maphash"
	"net/http"
	"net/netip"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
)

// A private address that sends a forwarding header is most likely a proxy that is missing from
// Options.TrustedProxies. All the proxy's clients then share its limits, and to ban the proxy for exceeding them
// would close the whole site. Such an address is remembered, since the proxy's own health checks come without the
// header.

const maxUnlistedProxies = 4096

// sharedSpace is for carriers' NAT, and some clouds put their proxies in it.
var sharedSpace = netip.MustParsePrefix("100.64.0.0/10")

func isPrivate(addr netip.Addr) bool {
	return addr.IsPrivate() || addr.IsLoopback() || addr.IsLinkLocalUnicast() || sharedSpace.Contains(addr)
}

// forwardingHeader returns the name of a forwarding header that the request has, or "" if it has none.
func (cl *Clients) forwardingHeader(sent http.Header) string {
	for _, name := range []string{cl.header, "X-Forwarded-For", "Forwarded", "X-Real-Ip"} {
		if len(sent[name]) > 0 {
			return name
		}
	}
	return ""
}

// noteUnlisted remembers a private address that has sent a forwarding header, and warns of the first such address.
func (cl *Clients) noteUnlisted(addr netip.Addr, header string) {
	cl.warnings.untrustedProxy(addr, header)
	cl.unlisted.add(cl.Network(addr))
}

// IsUnlistedProxy reports whether a client's network has acted as a proxy that is missing from TrustedProxies.
func (cl *Clients) IsUnlistedProxy(network netip.Prefix) bool { return cl.unlisted.has(network) }

// unlistedProxies holds the networks of the addresses that seem to be unlisted proxies. It is safe for concurrent
// use.
type unlistedProxies struct {
	seed     maphash.Seed
	networks *boundedmap.Map[netip.Prefix, lastSeen]
}

// lastSeen is in Unix seconds.
type lastSeen int64

// Worth implements boundedmap.Entry, so that the proxies that were seen longest ago are evicted first.
func (t lastSeen) Worth(int64) float64 { return float64(t) }

func newUnlistedProxies() unlistedProxies {
	return unlistedProxies{
		seed:     maphash.MakeSeed(),
		networks: boundedmap.New[netip.Prefix, lastSeen](maxUnlistedProxies),
	}
}

func (u unlistedProxies) add(network netip.Prefix) {
	now := time.Now().Unix()
	shard := u.networks.Lock(maphash.Comparable(u.seed, network))
	defer shard.Unlock()
	_, found := shard.Get(network)
	shard.Put(network, lastSeen(now), found, now)
}

func (u unlistedProxies) has(network netip.Prefix) bool {
	shard := u.networks.Lock(maphash.Comparable(u.seed, network))
	defer shard.Unlock()
	_, found := shard.Get(network)
	return found
}
