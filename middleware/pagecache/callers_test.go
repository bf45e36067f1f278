package pagecache_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"go.opentelemetry.io/otel/trace"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type contextKey struct{}

// signIn stores the Authorization header in each place that a program might.
func signIn(c *gin.Context) {
	if user := c.GetHeader("Authorization"); user != "" {
		c.Set("user", user)
		c.Request = c.Request.WithContext(context.WithValue(c.Request.Context(), contextKey{}, user))
		c.Header("X-User", user)
	}
}

func TestAPublicHandlerSeesNothingOfItsCaller(t *testing.T) {
	a := inProcess(t).app()
	a.ContextWithFallback = true
	a.Use(signIn, func(c *gin.Context) {
		c.SetAccepted("secret/type")
		c.Query("token") // Gin caches the parsed query
		c.Request.URL.RawQuery = "page=2"
		c.Request.PostForm = map[string][]string{"form": {"secret"}}
	})
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		r := c.Request
		c.String(http.StatusOK, "%d %s %v", a.read(c), c.Query("page"), []any{
			r.Header, r.Cookies(), r.RemoteAddr, c.ClientIP(), r.URL, r.RequestURI, *r.TLS,
			c.Query("token"), c.PostForm("form"),
			c.GetString("user"), c.Value(contextKey{}), r.Context().Value(contextKey{}), c.Accepted, c.Writer.Header(),
			trace.SpanContextFromContext(r.Context()).TraceState(), fmt.Sprint(r.Context().Deadline()),
		})
	})
	request := newRequest(http.MethodGet, "https://secret@example.com/?token=secret",
		"Authorization: secret", "Cookie: id=secret", "X-Forwarded-For: 203.0.113.9", "Accept-Language: secret")
	request.RemoteAddr, request.TLS = "203.0.113.9:1", &tls.ConnectionState{ServerName: "secret"}
	span := trace.SpanContext{}.WithTraceState(must(trace.ParseTraceState("a=secret")))
	ctx, cancel := context.WithTimeout(trace.ContextWithSpanContext(t.Context(), span), time.Hour)
	defer cancel()
	body := a.send(request.WithContext(ctx)).Body.String()
	leaks := strings.Contains(body, "secret") || strings.Contains(body, "203.0")
	if !strings.HasPrefix(body, "1 2 ") || !strings.HasSuffix(body, "UTC false]") || leaks {
		t.Error(body)
	}
	r := a.get("https://example.com/").is(t, body, hit)
	want(t, "an earlier middleware's header", r.header("X-User"), "")
}

func TestAllThatAHandlerSeesIsInTheKey(t *testing.T) {
	a := inProcess(t).app()
	a.UseRawPath = true
	a.Use(func(c *gin.Context) {
		c.AddParam("me", c.GetHeader("Authorization"))
		c.Header("Content-Type", c.GetHeader("Accept"))
	})
	handler := func(c *gin.Context) {
		r := c.Request
		c.String(http.StatusOK, "%d %s %s %v %s %s",
			a.read(c), r.Host, r.RequestURI, r.TLS != nil, c.Params, c.Writer.Header())
	}
	a.GET("/*path", a.Public(plain), handler)
	requests := [][]string{
		{"http://a/x"}, {"https://a/x"}, {"http://b/x"}, {"http://a/y"},
		{"http://a/x?q"}, {"http://a/%78"}, {"http://a/x%3Fq"},
		{"http://a/x", "Authorization: ann"}, {"http://a/x", "Accept: text/csv"},
	}
	bodies := map[string]bool{}
	for _, request := range requests {
		first := a.get(request[0], request[1:]...)
		want(t, fmt.Sprint(request), first.header("Cache-Status"), stored)
		a.get(request[0], request[1:]...).is(t, first.Body.String(), hit)
		bodies[first.Body.String()] = true
	}
	want(t, "different responses", len(bodies), len(requests))
}

// saying returns handlers that all have one name.
//
//go:noinline
func saying(a *app, text string) gin.HandlerFunc {
	return func(c *gin.Context) { c.String(http.StatusOK, "%s %d", text, a.read(c)) }
}

func TestRoutesThatLookAlikeShareNothing(t *testing.T) {
	a := inProcess(t).app()
	route := func(cached gin.HandlerFunc, text string) *app {
		other := *a
		other.Engine = gin.New()
		other.GET("/", cached, saying(a, text))
		return &other
	}
	shared := a.Public(plain)
	admin := route(shared, "admin")
	admin.HEAD("/", shared, func(c *gin.Context) { a.read(c) })
	admin.send(newRequest(http.MethodHead, "/")).is(t, "", stored)
	admin.get("/").is(t, "admin 1", stored)
	route(a.Public(plain), "shop").get("/").is(t, "shop 1", stored)
	route(shared, "blog").get("/").is(t, "blog 1", unstored("middleware of another router"))
}

func TestOneMiddlewareServesAGroup(t *testing.T) {
	a := inProcess(t).app()
	a.Use(signIn, a.Public(plain))
	a.GET("/items/:id", a.showStock)
	a.GET("/own", a.Private(plain, "user"), func(c *gin.Context) {
		c.String(http.StatusOK, "%d %s", a.read(c), c.GetString("user"))
	})
	a.NoRoute(func(c *gin.Context) { c.String(c.Writer.Status(), "missing %d", a.read(c)) })
	for _, status := range []string{stored, hit} {
		a.get("/items/2").is(t, "2", status)
		a.get("/own", "Authorization: ann").is(t, "1 ann", status)
		want(t, "status", a.get("/none").is(t, "missing 1", status).Code, http.StatusNotFound)
	}
	want(t, "hits", a.stats("GET /items/:id").Hits, 1)
	want(t, "hits without a route", a.stats("(no route)").NullHits, 1)
}

func TestAPrivateRouteKeepsUsersApart(t *testing.T) {
	a := inProcess(t).app()
	a.Use(signIn, func(c *gin.Context) { c.Set("theme", c.GetHeader("X-Theme")) })
	handler := func(c *gin.Context) {
		c.String(http.StatusOK, "%d %s %v %s",
			a.read(c), c.GetString("user"), c.Request.Context().Value(contextKey{}), c.GetString("theme"))
	}
	a.GET("/gin", a.Private(plain, "user"), handler)
	a.GET("/request", a.Private(plain, contextKey{}, "theme", "absent"), handler)
	for _, status := range []string{stored, hit} {
		for _, user := range []string{"ann", "bob"} {
			r := a.get("/gin", "Authorization: "+user, "X-Theme: dark").is(t, "1 "+user+" <nil> ", status)
			want(t, "Cache-Control", r.header("Cache-Control"), "private")
			for _, theme := range []string{"dark", "light"} {
				a.get("/request", "Authorization: "+user, "X-Theme: "+theme).is(t, "1  "+user+" "+theme, status)
			}
		}
		a.get("/gin", "X-Theme: dark").is(t, "1  <nil> dark", unstored("caller without a name"))
	}
}

func TestWhatNamesAUser(t *testing.T) {
	type claims map[string]any
	type id int
	manyClaims := func(sub string) claims { return claims{"sub": sub, "a": 1.0, "b": []any{"x"}, "c": true, "d": nil} }
	a := inProcess(t).app()
	var user any
	setUser := func(c *gin.Context) { c.Set("user", user) }
	a.GET("/", setUser, a.Private(plain, "user"), func(c *gin.Context) { a.read(c) })
	for _, named := range []func() any{
		func() any { return 7 }, func() any { return id(7) },
		func() any { return "7" }, func() any { return [16]byte{7} },
		func() any { return &item{ID: 7} }, func() any { return &item{ID: 7, Tags: []cachetest.Tag{{Name: "admin"}}} },
		func() any { return manyClaims("7") }, func() any { return manyClaims("8") },
	} {
		for _, status := range []string{stored, hit, hit, hit} {
			user = named()
			a.get("/").is(t, "", status)
		}
	}
	for _, user = range []any{nil, 0, "", (*item)(nil), &item{}, claims(nil)} {
		a.get("/").is(t, "", unstored("caller without a name"))
	}
	for _, user = range []any{a.db, claims{"f": t.Name}} {
		a.get("/").is(t, "", unstored("type that cannot be stored"))
	}
}

func TestAChangeToTheRowThatAuthenticationLoadsShowsAtOnce(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/", func(c *gin.Context) {
		var user cachetest.Tag
		must(0, a.db.Take(&user, 1).Error)
		c.Set("user", &user)
	}, a.Private(plain, "user"), func(c *gin.Context) {
		c.String(http.StatusOK, "%s %d", c.MustGet("user").(*cachetest.Tag).Name, a.read(c))
	})
	a.get("/").is(t, "red 1", stored)
	a.get("/").is(t, "red 1", hit)
	must(0, a.db.Model(&cachetest.Tag{ID: 1}).Update("name", "green").Error)
	a.get("/").is(t, "green 1", stored)
}

func TestAllThatPartitionReadsIsInTheKey(t *testing.T) {
	type claims struct{ Tenant, Name string }
	a := inProcess(t).app()
	policy := cacheaside.Policy{Partition: func(ctx context.Context) string {
		return ctx.Value("claims").(claims).Tenant
	}}
	a.Use(func(c *gin.Context) { c.Set("claims", claims{"acme", c.GetHeader("Authorization")}) })
	a.GET("/", a.Public(policy), func(c *gin.Context) {
		c.String(http.StatusOK, "%d %v", a.read(c), c.MustGet("claims"))
	})
	a.get("/", "Authorization: ann").is(t, "1 {acme ann}", stored)
	a.get("/", "Authorization: bob").is(t, "1 {acme bob}", stored)
}

func TestAnEarlierMiddlewaresVaryCountsUnlessItIsItsOwnBusiness(t *testing.T) {
	a := inProcess(t).app()
	a.Use(func(c *gin.Context) { c.Header("Vary", "Origin, Accept-Encoding, Cookie, Accept-Language") })
	a.GET("/", a.Public(plain), func(c *gin.Context) { c.String(http.StatusOK, "%d %v", a.read(c), c.Request.Header) })
	a.get("/", "Accept-Language: de").is(t, "1 map[Accept-Language:[de]]", stored)
	a.get("/", "Accept-Language: de", "Origin: a", "Accept-Encoding: br", "Cookie: a=b").
		is(t, "1 map[Accept-Language:[de]]", hit)
}

func TestACallerWithCredentialsIsNotTreatedAsAStranger(t *testing.T) {
	a := inProcess(t).app()
	a.Use(func(c *gin.Context) { c.SetSameSite(http.SameSiteStrictMode) })
	for path, toStranger := range map[string]gin.HandlerFunc{
		"/cookie":   func(c *gin.Context) { c.SetCookie("cart", "new", 0, "/", "", false, false) },
		"/no-store": func(c *gin.Context) { c.Header("Cache-Control", "no-store") },
		"/refusal":  func(c *gin.Context) { c.Status(http.StatusUnauthorized) },
		"/redirect": func(c *gin.Context) { c.Redirect(http.StatusFound, "/login") },
		"/error":    func(c *gin.Context) { _ = c.Error(http.ErrNoCookie) },
	} {
		a.GET(path, a.Public(plain), func(c *gin.Context) {
			if cart, err := c.Cookie("cart"); err == nil {
				c.String(http.StatusOK, "%s %d", cart, a.read(c))
			} else {
				toStranger(c)
			}
		})
		r := a.get(path, "Cookie: cart=mine")
		want(t, path, fmt.Sprint(r.Code, " ", r.Body, r.header("Set-Cookie")), "200 mine 1")
	}
	want(t, "a stranger's cookie", a.get("/cookie").header("Set-Cookie"), "cart=new; Path=/; SameSite=Strict")
}

func TestVaryIsHonouredOnEveryInstance(t *testing.T) {
	w := onRedis(t)
	apps := []*app{w.app(), w.app()}
	for _, a := range apps {
		a.Use(func(c *gin.Context) { c.Header("Vary", "Origin") })
		a.GET("/", a.Public(plain), func(c *gin.Context) {
			c.Header("Vary", "accept-language, Cookie")
			c.String(http.StatusOK, "%d%s%s%s",
				a.read(c), c.GetHeader("Accept-Language"), c.GetHeader("Cookie"), c.GetHeader("Other"))
		})
	}
	for i, status := range []string{stored, hit} {
		a := apps[i]
		r := a.get("/", "Accept-Language: de", "Other: x").is(t, "1de", status)
		want(t, "Vary", r.header("Vary"), "Origin, accept-language, Cookie")
		a.get("/", "Accept-Language: fr").is(t, "1fr", status)
		a.get("/").is(t, "1", hit)
		a.get("/", "Cookie: ann").is(t, "1ann", unstored("Vary"))
		w.awaitFills()
	}
}

func TestAResponseThatIsNotStoredHonoursVaryToo(t *testing.T) {
	w := inProcess(t)
	a := w.app()
	for path, finish := range map[string]gin.HandlerFunc{
		"/cookie": func(c *gin.Context) { c.Header("Set-Cookie", "a=b") },
		"/stream": func(c *gin.Context) { c.Writer.Flush() },
	} {
		a.GET(path, a.Public(plain), func(c *gin.Context) {
			c.Header("Vary", "Accept-Language")
			finish(c)
			c.String(http.StatusOK, "%d%s", a.read(c), c.GetHeader("Accept-Language"))
		})
		want(t, path, a.get(path, "Accept-Language: de").Body.String(), "1de")
	}
	a.GET("/write", a.Public(plain), func(c *gin.Context) {
		c.Header("Vary", "Accept-Language")
		must(0, a.db.Exec("UPDATE items SET stock = stock + 1").Error)
		c.String(http.StatusOK, "%d%s", a.read(c), c.GetHeader("Accept-Language"))
	})
	want(t, "a handler that has written does not run again", a.get("/write", "Accept-Language: de").Body.String(), "2")
	want(t, "the next", a.get("/write", "Accept-Language: de").Body.String(), "3de")
}

func TestAPrivateRouteMayVaryByCredentials(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/", signIn, a.Private(plain, "user"), func(c *gin.Context) {
		c.Header("Vary", "Authorization")
		c.Header("Cache-Control", "private, max-age=5")
		c.String(http.StatusOK, "%d %s", a.read(c), c.GetHeader("Authorization"))
	})
	a.get("/", "Authorization: ann").is(t, "1 ann", stored)
	second := a.get("/", "Authorization: ann").is(t, "1 ann", hit)
	want(t, "Cache-Control", second.header("Cache-Control"), "private, max-age=5")
}
