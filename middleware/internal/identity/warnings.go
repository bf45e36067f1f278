package identity

import (
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
)

// silentLookups is how often a trusted peer may come without the forwarding header before a warning is logged. A
// proxy's first requests are often its own health checks.
const silentLookups = 20

// proxyWarnings logs, once for each kind, the signs that proxies are misconfigured.
type proxyWarnings struct {
	log    *slog.Logger
	header string

	untrusted, silent, noAddress sync.Once
	// silences counts lookups without the header, by the last byte of a trusted peer's address. A count is negative
	// once a peer with that byte has sent the header.
	silences [256]atomic.Int32
}

// trustedPeer notes a request from a trusted proxy, and warns if that proxy never sends the forwarding header.
func (w *proxyWarnings) trustedPeer(peer netip.Addr, sentHeader bool) {
	count := &w.silences[peer.As16()[15]]
	switch n := count.Load(); {
	case n < 0:
	case sentHeader:
		count.Store(-1)
	case n < silentLookups:
		count.CompareAndSwap(n, n+1)
	default:
		w.silent.Do(func() {
			w.log.Warn("ginshield: a trusted proxy never sends the forwarding header, "+
				"so its clients share one bucket; unless it only checks health, see ProxyHeader",
				"header", w.header, "peer", peer.String())
		})
	}
}

func (w *proxyWarnings) untrustedProxy(addr netip.Addr, header string) {
	w.untrusted.Do(func() {
		w.log.Warn("ginshield: ignoring a forwarding header from a private address; "+
			"if that is your proxy, add it to TrustedProxies",
			"header", header, "peer", addr.String())
	})
}

func (w *proxyWarnings) clientWithoutAddress() {
	w.noAddress.Do(func() {
		w.log.Warn(`ginshield: requests without a client address share one bucket; ` +
			`behind a Unix socket, add "unix" to TrustedProxies`)
	})
}
