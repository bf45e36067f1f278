package middleware

import (
	"encoding/json"
	"errors"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/middleware/internal/override"
)

const maxAdminBody = 64 << 10

// MountAdmin adds the operator's routes. They have no authentication of their
// own: mount them on a group that has yours. Do it before router.Use adds
// Blacklist, or a ban of your own address locks you out.
//
//	GET    /bans?subject=&reason=&kind=&limit=&cursor=   a blacklist.Page
//	POST   /bans                  {"subject", "duration", "reason", "allow_wide"}
//	DELETE /bans?subject=         lifts a ban
//	GET    /bans/import           the imported lists
//	POST   /bans/import?source=&dry_run=   a blocklist as the body
//	DELETE /bans/import?source=   removes an imported list
//	GET    /bans/export?source=
//	POST   /limits/reset          {"rule", "subject", "key"}
//	GET    /limits/explain?subject=&key=
//	GET    /limits/overrides
//	PUT    /limits/overrides      an Override
//	DELETE /limits/overrides?rule=&subject=&key=&everyone=
//	GET    /limits/stats          see Stats
//
// Errors are application/problem+json, whatever Options.OnRefusal does. A reset or a removal that finds nothing to do
// answers 200 and {"matched": false}. A rule that has a Key is explained only if that key is given too. For a rule with
// LimitsFor, the routes use the limits that it last gave the caller.
func (g *Guard) MountAdmin(group gin.IRoutes) {
	group.GET("/bans", g.listBans)
	group.POST("/bans", g.addBan)
	group.DELETE("/bans", g.liftBan)
	group.GET("/bans/import", g.listSources)
	group.POST("/bans/import", g.importBans)
	group.DELETE("/bans/import", g.removeList)
	group.GET("/bans/export", g.exportBans)
	group.POST("/limits/reset", g.resetBuckets)
	group.GET("/limits/explain", g.explain)
	group.GET("/limits/overrides", g.listOverrides)
	group.PUT("/limits/overrides", g.putOverride)
	group.DELETE("/limits/overrides", g.deleteOverride)
	group.GET("/limits/stats", func(c *gin.Context) { c.JSON(http.StatusOK, g.Stats()) })
}

// readBody decodes the request's JSON body. If that fails, it answers with 400 and reports false.
func readBody[T any](c *gin.Context) (body T, ok bool) {
	decoder := json.NewDecoder(http.MaxBytesReader(c.Writer, c.Request.Body, maxAdminBody))
	decoder.DisallowUnknownFields() // a misspelt "duration" would ban for good
	if err := decoder.Decode(&body); err != nil {
		problem(c, http.StatusBadRequest, "body: "+err.Error())
		return body, false
	}
	return body, true
}

// failed reports whether err is not nil, and in that case answers the request with the status that fits the error.
func (g *Guard) failed(c *gin.Context, err error) bool { return g.changeFailed(c, err, nil) }

// changeFailed is like failed, for a change of bans. If the change was made on this instance but did not reach
// Redis, the answer also holds result.
func (g *Guard) changeFailed(c *gin.Context, err error, result any) bool {
	bodyTooLarge := errors.As(err, new(*http.MaxBytesError))
	switch {
	case err == nil:
		return false
	case errors.Is(err, blacklist.ErrNotStored):
		g.log.Warn("ginshield: a change of bans did not reach Redis", "error", err)
		madeOnlyHere(c, result)
	case errors.Is(err, override.ErrNotStored):
		g.log.Warn("ginshield: a change of limits did not reach Redis", "error", err)
		problem(c, http.StatusServiceUnavailable, override.ErrNotStored.Error())
	case errors.Is(err, errNoRule):
		problem(c, http.StatusNotFound, err.Error())
	case bodyTooLarge || errors.Is(err, blacklist.ErrTooLarge):
		problem(c, http.StatusRequestEntityTooLarge, err.Error())
	default:
		problem(c, http.StatusBadRequest, err.Error())
	}
	return true
}

// madeOnlyHere answers with 503 for a change that this instance has made, but that has not reached Redis.
func madeOnlyHere(c *gin.Context, result any) {
	const status = http.StatusServiceUnavailable
	body := gin.H{
		"title":  http.StatusText(status),
		"status": status,
		"detail": "the change is made on this instance, and reaches the others when Redis is back",
	}
	if result != nil {
		body["on_this_instance"] = result
	}
	c.Header("Content-Type", problemType)
	c.AbortWithStatusJSON(status, body)
}

// problem aborts the request, and answers with an application/problem+json body.
func problem(c *gin.Context, status int, detail string) {
	c.Abort()
	c.Data(status, problemType, problemBody(status, detail, ""))
}
