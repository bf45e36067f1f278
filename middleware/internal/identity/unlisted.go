package identity

import (
	"hash/maphash"
	"net/http"
	"net/netip"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
)

// A private address that sends a forwarding header is most likely a proxy that is missing from
// Options.TrustedProxies. All of its clients then share its limits, and to ban it for that would close
// the whole site. It is remembered, since its own health checks come without the header.

const maxUnlistedProxies = 4096

// sharedSpace is for carriers' NAT, and some clouds put their proxies in it.
var sharedSpace = netip.MustParsePrefix("100.64.0.0/10")

func isPrivate(addr netip.Addr) bool {
	return addr.IsPrivate() || addr.IsLoopback() || addr.IsLinkLocalUnicast() || sharedSpace.Contains(addr)
}

// forwardingHeader returns the name of one that was sent, or "".
func (cl *Clients) forwardingHeader(sent http.Header) string {
	for _, name := range []string{cl.header, "X-Forwarded-For", "Forwarded", "X-Real-Ip"} {
		if len(sent[name]) > 0 {
			return name
		}
	}
	return ""
}

// noteUnlisted takes a private address that has sent a forwarding header.
func (cl *Clients) noteUnlisted(addr netip.Addr, header string) {
	cl.warnings.untrustedProxy(addr, header)
	cl.unlisted.add(cl.Network(addr))
}

// IsUnlistedProxy reports whether a client's network has been seen to act as such a proxy.
func (cl *Clients) IsUnlistedProxy(network netip.Prefix) bool { return cl.unlisted.has(network) }

// unlistedProxies holds the networks of such addresses. It is safe for concurrent use.
type unlistedProxies struct {
	seed     maphash.Seed
	networks *boundedmap.Map[netip.Prefix, lastSeen]
}

// lastSeen is in Unix seconds.
type lastSeen int64

func (t lastSeen) Worth(int64) float64 { return float64(t) }

func newUnlistedProxies() unlistedProxies {
	return unlistedProxies{seed: maphash.MakeSeed(), networks: boundedmap.New[netip.Prefix, lastSeen](maxUnlistedProxies)}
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
