package bench
import ("testing";"context";"net/http"
"github.com/gin-gonic/gin"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/ratelimit"
)
type oc struct{ v [3]string; d ratelimit.Decision }
type oc2 struct{ context.Context; oc; r http.Request }
func hs(c *gin.Context, o *oc) { h:=c.Writer.Header(); o.v=[3]string{"1","2","3"}; h["X-Ratelimit-Limit"]=o.v[0:1:1];h["X-Ratelimit-Remaining"]=o.v[1:2:2];h["X-Ratelimit-Reset"]=o.v[2:3:3] }
func BenchmarkX(b *testing.B) {
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	roomy := ratelimit.PerSecond(10_000)
	l := must(ratelimit.New(nil, ratelimit.Options{}))
	al := func(c *gin.Context) ratelimit.Decision { return must(l.Allow(context.Background(), c.Request.RemoteAddr, roomy)) }
	for n, h := range map[string]gin.HandlerFunc{
	"v0": func(c *gin.Context){ hs(c,&oc{d:al(c)}) },
	"v1": func(c *gin.Context){ o:=&oc{d:al(c)}; hs(c,o); c.Set("k",o) },
	"v1 no limiter": func(c *gin.Context){ o:=&oc{}; hs(c,o); c.Set("k",o) },
	"v2": func(c *gin.Context){ o:=&oc2{Context:c.Request.Context()}; o.d=al(c); hs(c,&o.oc); o.r=*c.Request.WithContext(o); c.Request=&o.r },
	} { compare(n,"seth",rdb,64,through(h,evenly(10000)),through(withSethvargo(b,roomy),evenly(10000))) }
}
