package bench

import (
	"context"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/sethvargo/go-limiter/memorystore"
	ulule "github.com/ulule/limiter/v3"
	ululegin "github.com/ulule/limiter/v3/drivers/middleware/gin"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"

	"github.com/ginshield/ginshield/ratelimit"
)

func withUlule(rdb *redis.Client, limit ratelimit.Limit) gin.HandlerFunc {
	store := must(ululeredis.NewStoreWithOptions(rdb, ulule.StoreOptions{Prefix: "ulule" + limit.String()}))
	return ululegin.NewMiddleware(ulule.New(store, ulule.Rate{Period: limit.Period, Limit: int64(limit.Rate)}))
}

func answer(c *gin.Context, allowed bool, limit, remaining, reset int) {
	c.Header("X-RateLimit-Limit", strconv.Itoa(limit))
	c.Header("X-RateLimit-Remaining", strconv.Itoa(remaining))
	c.Header("X-RateLimit-Reset", strconv.Itoa(reset))
	if !allowed {
		c.AbortWithStatus(http.StatusTooManyRequests)
	}
}

func withRedisRate(rdb *redis.Client, limit ratelimit.Limit) gin.HandlerFunc {
	limiter := redis_rate.NewLimiter(rdb)
	return func(c *gin.Context) {
		r := must(limiter.Allow(c.Request.Context(), c.ClientIP(), redis_rate.PerSecond(limit.Rate)))
		answer(c, r.Allowed > 0, limit.Rate, r.Remaining, int(r.ResetAfter/time.Second))
	}
}

// withSethvargo can also leave its result for the handlers, as we do for DecisionOf.
func withSethvargo(b *testing.B, limit ratelimit.Limit, tellsHandlers bool) gin.HandlerFunc {
	store := must(memorystore.New(&memorystore.Config{Tokens: uint64(limit.Rate), Interval: limit.Period}))
	b.Cleanup(func() { must(0, store.Close(context.Background())) })
	return func(c *gin.Context) {
		tokens, remaining, reset, ok, err := store.Take(c.Request.Context(), c.ClientIP())
		if tellsHandlers {
			c.Set("limit", [3]uint64{tokens, remaining, reset})
		}
		answer(c, must(ok, err), int(tokens), int(remaining), int(reset/1e9))
	}
}

// windowScript counts a request in a window that begins with its first request. It returns the count, and the
// milliseconds that are left of the window.
var windowScript = rueidis.NewLuaScript(`
local count = redis.call('INCR', KEYS[1])
if count == 1 then
  redis.call('PEXPIRE', KEYS[1], ARGV[1])
end
return {count, redis.call('PTTL', KEYS[1])}
`)

// withFixedWindow does the least work that a limiter on Redis can do, on the client that pipelines best. It stands
// for rueidislimiter.
func withFixedWindow(b *testing.B, rdb *redis.Client, limit ratelimit.Limit) gin.HandlerFunc {
	client := must(rueidis.NewClient(rueidis.ClientOption{
		InitAddress:       []string{rdb.Options().Addr},
		DisableCache:      true,
		PipelineMultiplex: -1,
	}))
	b.Cleanup(client.Close)
	prefix, length := "window:"+limit.String()+":", []string{strconv.FormatInt(limit.Period.Milliseconds(), 10)}
	return func(c *gin.Context) {
		keys := []string{prefix + c.ClientIP()}
		reply := must(windowScript.Exec(context.Background(), client, keys, length).AsIntSlice())
		count, left := int(reply[0]), time.Duration(reply[1])*time.Millisecond
		answer(c, count <= limit.Rate, limit.Rate, max(limit.Rate-count, 0), int(left/time.Second))
	}
}
