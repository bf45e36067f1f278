package middleware

import (
	"net/http"
	"net/netip"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/keytext"
)

// owner is the caller whose buckets a request spends under a rule: an address, a user or a key.
type owner struct {
	by   By
	user blacklist.Subject // under ByUser
	addr netip.Addr        // under ByIP: the first address of the client's network
	key  string
	// preflight gives a browser's CORS preflights buckets of their own. Otherwise each cross-origin call would cost
	// two tokens.
	preflight bool
}

// ownerOf returns the owner of a request's buckets. A request that lacks the user or key that the rule asks for is
// limited by its address.
func (g *Guard) ownerOf(c *gin.Context, rule *Rule, user blacklist.Subject, addr netip.Addr) owner {
	who := owner{user: user, preflight: isPreflight(c.Request)}
	if rule.Key != nil {
		who.key = rule.Key(c)
	}
	switch {
	case rule.By == ByKey && who.key != "":
		who.by = ByKey
	case user != blacklist.Subject{}:
		who.by = ByUser
	case addr.Is6():
		who.addr = g.clients.Network(addr).Addr()
	default:
		who.addr = addr
	}
	return who
}

// ownerNamed returns the owner that an operator means by a subject, a key, or both.
func (g *Guard) ownerNamed(s blacklist.Subject, key string) owner {
	switch {
	case s.Network().IsValid():
		return owner{by: ByIP, addr: g.clients.Network(s.Network().Addr()).Addr(), key: key}
	case s != blacklist.Subject{}:
		return owner{by: ByUser, user: s, key: key}
	}
	return owner{by: ByKey, key: key}
}

func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions &&
		r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

// bucketKey joins the rule's name, the user or address, and the key with newlines. Names and
// users hold none, and an address has a fixed length, so no two owners share a bucket.
func (who *owner) bucketKey(rule string) string {
	key := append(make([]byte, 0, 64), rule...)
	if who.preflight {
		key = append(key, " preflight"...)
	}
	if who.by == ByIP {
		raw := who.addr.As16() // formatting it would cost a flood a tenth of its time
		key = append(append(key, "\n@"...), raw[:]...)
	} else {
		key = append(append(key, '\n'), who.user.String()...)
	}
	return string(append(append(key, '\n'), who.key...))
}

// keyDigestMark comes before a key's digest in an override. The key itself may be a secret, and is never stored.
const keyDigestMark = "key#"

// overrideName returns the name that an override has for the owner.
func (g *Guard) overrideName(who owner) string {
	switch who.by {
	case ByKey:
		return keyDigestMark + keytext.Digest(who.key)
	case ByUser:
		return who.user.String()
	default:
		return blacklist.Network(g.clients.Network(who.addr)).String()
	}
}
