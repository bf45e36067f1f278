package middleware

import (
	"log/slog"
	"net/netip"
	"sync"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/middleware/internal/identity"
)

// ClientIP returns the caller's address as the Guard sees it, behind any trusted proxies. For a peer that has no
// address, as on a Unix socket, the result is the zero Addr. All such requests share one bucket, and no ban falls
// on them.
func (g *Guard) ClientIP(c *gin.Context) netip.Addr { return g.clients.Address(c.Request) }

// UserFromContext returns an Options.User that reads what authentication
// stored with c.Set(key, ...): an integer, a string, a UUID or another
// fmt.Stringer, or a pointer to one. For an id inside claims, path names the
// struct fields or map keys that lead to it:
//
//	UserFromContext("claims", "Subject") // a struct
//	UserFromContext("claims", "sub")     // a map, such as jwt.MapClaims
//
// A request whose id is absent or zero is anonymous. A request whose stored value
// holds no id is anonymous too, and the first is logged through slog's default logger.
func UserFromContext(key string, path ...string) func(*gin.Context) string {
	var warn sync.Once
	return func(c *gin.Context) string {
		stored, _ := c.Get(key)
		id, err := identity.UserID(stored, path)
		if err != nil {
			warn.Do(func() {
				slog.Warn("ginshield: no user id found, so such requests count as anonymous", "key", key, "error", err)
			})
		}
		return id
	}
}

// userOf returns the signed-in user, or the zero Subject.
func (g *Guard) userOf(c *gin.Context) blacklist.Subject {
	if g.user == nil {
		return blacklist.Subject{}
	}
	return blacklist.User(g.user(c))
}
