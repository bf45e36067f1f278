package pagecache_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

func TestTheETagIsStrongAndEqualOnEveryInstance(t *testing.T) {
	w := inProcess(t)
	a, b := w.app(), w.app() // in process, they share no entries
	a.GET("/:id", a.Public(plain), a.showStock)
	b.GET("/:id", b.Public(plain), b.showStock)
	tag := a.get("/1").header("ETag")
	if len(tag) < 20 || !strings.HasPrefix(tag, `"`) || !strings.HasSuffix(tag, `"`) {
		t.Fatalf("ETag %s", tag)
	}
	want(t, "on a miss elsewhere", b.get("/1", "If-None-Match: "+tag).is(t, "", stored).Code, http.StatusNotModified)
	a.setStock(1, 7)
	if a.get("/1", "If-None-Match: "+tag).is(t, "7", stored).header("ETag") == tag {
		t.Error("the ETag has not changed with the body")
	}
	want(t, "that of a 404", a.get("/50").header("ETag"), "")
}

func TestConditions(t *testing.T) {
	const modified, earlier = "Tue, 14 Nov 2023 22:13:20 GMT", "Mon, 13 Nov 2023 22:13:20 GMT"
	w := inProcess(t)
	a := w.app()
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		c.Header("ETag", `"own"`)
		c.Header("Last-Modified", modified)
		c.Header("Cache-Control", "max-age=5")
		c.String(http.StatusOK, "%d", a.read(c))
	})
	for headers, status := range map[string]int{
		`If-None-Match: "own"`:                              http.StatusNotModified,
		`If-None-Match: "a,b", W/"own"`:                     http.StatusNotModified,
		`If-None-Match: "a"|If-None-Match: "own"`:           http.StatusNotModified,
		`If-None-Match: *`:                                  http.StatusNotModified,
		`If-None-Match: own`:                                http.StatusOK,
		`If-None-Match: "a"|If-Modified-Since: ` + modified: http.StatusOK,
		`If-Modified-Since: ` + modified:                    http.StatusNotModified,
		`If-Modified-Since: ` + earlier:                     http.StatusOK,
		`If-Match: "own"`:                                   http.StatusOK,
		`If-Match: W/"own"`:                                 http.StatusPreconditionFailed,
		`If-Unmodified-Since: ` + earlier:                   http.StatusPreconditionFailed,
		`Cache-Control: no-cache|Pragma: no-cache`:          http.StatusOK,
		`Cache-Control: max-age=0, no-store`:                http.StatusOK,
	} {
		r := a.get("/", strings.Split(headers, "|")...)
		want(t, headers, r.Code, status)
		want(t, headers+": has a body", r.Body.Len() > 0, status == http.StatusOK)
		want(t, headers+": has a type", r.header("Content-Type") != "", status == http.StatusOK)
		want(t, headers, r.header("ETag")+r.header("Cache-Control"), `"own"max-age=5`)
	}
	want(t, "runs", w.runs.Load(), 1)
}

func TestHeadSharesTheResponseOfGet(t *testing.T) {
	a := inProcess(t).app()
	a.Match([]string{http.MethodGet, http.MethodHead}, "/", a.Public(plain), func(c *gin.Context) {
		c.String(http.StatusOK, "%d %s", a.read(c), c.Request.Method)
	})
	head := a.send(newRequest(http.MethodHead, "/")).is(t, "", stored)
	want(t, "Content-Length", head.header("Content-Length"), "5")
	want(t, "ETag", a.get("/").is(t, "1 GET", hit).header("ETag"), head.header("ETag"))
}

func TestEarlierMiddlewaresRunOnAHit(t *testing.T) {
	guard := must(middleware.New(nil, middleware.Options{}))
	defer guard.Close()
	a := inProcess(t).app()
	a.Use(guard.PerIP("site", ratelimit.PerHour(3)), func(c *gin.Context) {
		c.Header("X-Request-Id", c.GetHeader("X-Request-Id"))
		c.Header("Cache-Control", "no-store")
		c.Header("Link", "<earlier>")
		c.SetCookie("id", c.GetHeader("X-Request-Id"), 0, "/", "", false, false)
		c.Next()
		c.Writer.Header().Add("X-Own", "added") // to this response alone
	})
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		c.Header("Cache-Control", "max-age=5")
		c.Header("X-Own", "own")
		c.Header("Date", "then")
		c.Writer.Header().Add("Link", "<own>")
		c.String(http.StatusOK, "%d", a.read(c))
		c.Header("X-Late", "ignored")
	})
	for remaining, status := range []string{stored, hit, hit} {
		id := string(rune('2' - remaining))
		r := a.get("/", "X-Request-Id: "+id).is(t, "1", status)
		for name, value := range map[string]string{
			"X-RateLimit-Remaining": id, "X-Request-Id": id, "Set-Cookie": "id=" + id + "; Path=/",
			"Cache-Control": "max-age=5", "X-Own": "own", "Link": "<earlier>, <own>", "X-Late": "", "Date": "",
		} {
			want(t, name, r.header(name), value)
		}
	}
	want(t, "past the limit", a.get("/").Code, http.StatusTooManyRequests)
}
