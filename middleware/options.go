package middleware

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/gin-gonic/gin"
	"go.opentelemetry.io/otel/metric"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/middleware/internal/identity"
	"github.com/ginshield/ginshield/ratelimit"
)

// Options configures a Guard. The zero value is ready to use.
type Options struct {
	// TrustedProxies holds the addresses and CIDRs whose ProxyHeader is
	// believed, and "unix" for a peer on a Unix socket. Gin's own setting is
	// not used. Default: none, so the client is always the peer.
	TrustedProxies []string

	// TrustedHops is the number of further proxies in ProxyHeader that are trusted whatever their addresses, such
	// as a load balancer that appends its own address. If the number is too high, a client can choose its address.
	// Default: 0.
	TrustedHops int

	// ProxyHeader is "X-Forwarded-For", "Forwarded", or a header that your
	// proxy sets to one address, such as "CF-Connecting-IP". Default: "X-Forwarded-For".
	//
	// Choose a header that the proxy sets or appends to on every request, since one that it passes through is the
	// client's to forge. Only the last 32 entries are read.
	ProxyHeader string

	// IPv6Prefix is the length of the IPv6 network that counts as one client. Default: 64.
	//
	// An address in NAT64's 64:ff9b::/96 counts as its IPv4 address. Under another translation prefix, all such clients
	// would count as one.
	IPv6Prefix int

	// User returns the signed-in user's id, or "" for an anonymous request.
	// See UserFromContext. Default: none; PerUser needs it.
	User func(*gin.Context) string

	// Headers chooses the response headers that describe the limit. Default: XRateLimit.
	Headers Headers

	// OnRefusal writes the status and body of a refused request. The headers are set before it runs, and the later
	// handlers do not run. Default: an application/problem+json body.
	OnRefusal func(*gin.Context, Refusal)

	// Allowlist holds addresses, CIDRs and "user:<id>" that no ban touches.
	// Limits still apply to them. Default: none.
	Allowlist []string

	// Subscriptions keep imported lists equal to URLs or files. Default: none.
	Subscriptions []blacklist.Subscription

	// AutoBan turns strikes, such as refusals, into bans. Default: off.
	AutoBan blacklist.AutoBan

	// OnBan is called once for each ban, on the instance that made it. Default: none.
	OnBan func(blacklist.Ban)

	// MaxKeys bounds the buckets kept in process. Default: 1,000,000.
	MaxKeys int

	// Lease trades exactness for fewer Redis calls; see ratelimit.Options. Default: 0, exact.
	Lease time.Duration

	// OnOutage says how limits decide while Redis is unavailable. Default: ratelimit.LimitLocally.
	OnOutage ratelimit.Outage

	// Prefix starts every Redis key. Default: "ginshield".
	Prefix string

	// Budget is the longest wait for a Redis that has stopped answering. Default: 100 ms.
	Budget time.Duration

	// Logger receives changes of state, such as the start and end of an outage. Default: slog.Default().
	Logger *slog.Logger

	// MeterProvider receives metrics. Default: none.
	MeterProvider metric.MeterProvider
}

func (o Options) identity() identity.Options {
	return identity.Options{
		TrustedProxies: o.TrustedProxies,
		ProxyHeader:    o.ProxyHeader,
		TrustedHops:    o.TrustedHops,
		IPv6Prefix:     o.IPv6Prefix,
	}
}

func (o Options) store() bucket.Options {
	return bucket.Options{
		MaxKeys: o.MaxKeys, Lease: o.Lease, OnOutage: bucket.Outage(o.OnOutage),
		Prefix: o.Prefix, Budget: o.Budget, Logger: o.Logger, MeterProvider: o.MeterProvider,
	}
}

func (o Options) blacklist(proxies []netip.Prefix, onUnban func(blacklist.Subject)) blacklist.Options {
	return blacklist.Options{
		Allowlist: o.Allowlist, Subscriptions: o.Subscriptions, TrustedProxies: proxies,
		AutoBan: o.AutoBan, OnBan: o.OnBan, OnUnban: onUnban,
		Prefix: o.Prefix, Budget: o.Budget, Logger: o.Logger, MeterProvider: o.MeterProvider,
	}
}
