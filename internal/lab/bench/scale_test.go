package bench

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

// limitRule makes a guard's middleware for one named limit.
type limitRule func(*middleware.Guard, string, ratelimit.Limit) gin.HandlerFunc

// visitors returns a function that makes a visit as the client with a given number. Every second client goes over
// its limit, and earns a strike.
func visitors(b *testing.B, rdb *redis.Client, rule limitRule) func(int) {
	guard := must(middleware.New(rdb, middleware.Options{
		User:    func(c *gin.Context) string { return c.Request.RemoteAddr },
		AutoBan: blacklist.AutoBan{Strikes: 100, Window: 10 * time.Second},
		Logger:  testutil.Quiet,
	}))
	b.Cleanup(func() { guard.Close() })
	r := router(guard.Blacklist(), rule(guard, "bench", ratelimit.PerSecond(1)))
	template := httptest.NewRequest(http.MethodGet, "/", nil)
	return func(client int) {
		request := *template
		request.RemoteAddr = address(client)
		r.ServeHTTP(discard{http.Header{}}, &request)
		if client%2 == 0 {
			r.ServeHTTP(discard{http.Header{}}, &request)
		}
	}
}

// absentKeys returns a function that reads a row that does not exist. Without a filter, each read leaves a null marker.
func absentKeys(b *testing.B, rdb *redis.Client, filter bool) func(int) {
	db, cache := openCache(b, testutil.SQLite(b)(), rdb)
	must(0, db.CreateInBatches(make([]row, 10_000), 500).Error)
	policy := cacheaside.Policy{Near: cacheaside.NearHot, Bloom: cacheaside.Bloom{Keys: 10_000}}
	lookup := must(cacheaside.ByID[row, int64](cache, policy))
	if !filter { // and without the database, which would take a quarter of an hour
		policy.Bloom, policy.DependsOn = cacheaside.Bloom{}, onRows.DependsOn
		notFound := func(*gorm.DB, int64) (row, error) { return row{}, gorm.ErrRecordNotFound }
		lookup = must(cacheaside.Query(cache, "absent", notFound, policy))
	}
	cachetest.Ready(b, cache)
	return func(n int) {
		if _, err := lookup.Get(b.Context(), int64(-1-n)); !errors.Is(err, gorm.ErrRecordNotFound) {
			panic(err)
		}
	}
}

func BenchmarkFlatMemory(b *testing.B) {
	perIP := func(g *middleware.Guard, name string, limit ratelimit.Limit) gin.HandlerFunc {
		return g.PerIP(name, limit)
	}
	perUser := func(g *middleware.Guard, name string, limit ratelimit.Limit) gin.HandlerFunc {
		return g.PerUser(name, limit)
	}
	for _, where := range []string{"in process", "on Redis"} {
		for name, start := range map[string]func(*testing.B, *redis.Client) func(int){
			"addresses":   func(b *testing.B, rdb *redis.Client) func(int) { return visitors(b, rdb, perIP) },
			"user ids":    func(b *testing.B, rdb *redis.Client) func(int) { return visitors(b, rdb, perUser) },
			"absent keys": func(b *testing.B, rdb *redis.Client) func(int) { return absentKeys(b, rdb, rdb != nil) },
		} {
			b.Run(name+" "+where, func(b *testing.B) {
				var rdb *redis.Client
				if where == "on Redis" {
					rdb = testutil.Client(b, testutil.Redis(b).Addr)
				}
				printMemory(name+" "+where, rdb, start(b, rdb))
			})
		}
	}
}

// printMemory calls visit with ten million numbers, and prints the growth of memory on the way.
func printMemory(name string, rdb *redis.Client, visit func(int)) {
	const goroutines = 64
	before, done := heapMiB(), 0
	for _, until := range []int{1_000_000, 3_000_000, 10_000_000} {
		var workers sync.WaitGroup
		for worker := range goroutines {
			workers.Go(func() {
				for n := done + worker; n < until; n += goroutines {
					visit(n)
				}
			})
		}
		workers.Wait()
		done = until
		line := fmt.Sprintf("%-24s %8d: heap %5.1f MiB", name, until, heapMiB()-before)
		if rdb != nil {
			line += fmt.Sprintf(", Redis %5.1f MiB", redisInfo(rdb, "used_memory")/(1<<20))
		}
		fmt.Println(line)
	}
}

// cost is what a whole fleet has spent.
type cost [4]float64

var costNames = [len(cost{})]string{"Redis commands", "Redis bytes", "µs of Redis's CPU", "µs of the instances' CPU"}

// costOf runs work, and returns its cost and its length in seconds. Commands in scripts count.
func costOf(rdb *redis.Client, work func()) (spent cost, seconds float64) {
	read := func() cost {
		var own syscall.Rusage
		must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &own))
		return cost{
			redisInfo(rdb, "total_commands_processed"),
			redisInfo(rdb, "total_net_input_bytes", "total_net_output_bytes"),
			redisCPU(rdb) * 1e6,
			float64(own.Utime.Nano()+own.Stime.Nano()) / 1e3,
		}
	}
	before, began := read(), time.Now()
	work()
	for i, after := range read() {
		spent[i] = after - before[i]
	}
	return spent, time.Since(began).Seconds()
}

// startFleet starts instances that all have every lookup. Each table has ten, of different kinds.
func startFleet(b *testing.B, addr string, instances, lookups int) (writer *gorm.DB) {
	connect := testutil.SQLite(b)
	plain := testutil.Connect(b, connect(), gorm.Config{})
	for table := range lookups / 10 {
		must(0, plain.Table(fmt.Sprint("t", table)).AutoMigrate(&row{}))
		must(0, plain.Table(fmt.Sprint("t", table)).Create(make([]row, 100)).Error)
	}
	must(0, cacheaside.InstallJournal(plain))
	columns := []string{"id", "sku", "name", "category", "price"}
	for range instances {
		rdb := testutil.Client(b, addr)
		guard := must(middleware.New(rdb, middleware.Options{Budget: testutil.Patient, Logger: testutil.Quiet}))
		b.Cleanup(func() { guard.Close() })
		writer = testutil.Connect(b, connect(), gorm.Config{})
		cache := cachetest.Open(b, writer, rdb, cacheaside.Options{})
		for n := range lookups {
			table, column, order := fmt.Sprint("t", n/10), columns[n%5], []string{"id", "stock"}[n/5%2]
			lookup := must(cacheaside.Query(cache, strconv.Itoa(n), func(tx *gorm.DB, key int) (rows []row, err error) {
				err = tx.Table(table).Where(column+" = ?", key).Order(order).Limit(5).Find(&rows).Error
				return rows, err
			}, cacheaside.Policy{TTL: time.Hour}))
			for lookup.Stats().Hits == 0 {
				must(lookup.Get(b.Context(), 0))
			}
		}
	}
	return writer
}

func BenchmarkFleetSize(b *testing.B) {
	const writes = 2000
	var idle, write [2]cost
	for size, scale := range []int{1, 10} {
		b.Run(fmt.Sprintf("%d instances", 5*scale), func(b *testing.B) {
			addr := testutil.Redis(b).Addr
			rdb, writer := testutil.Client(b, addr), startFleet(b, addr, 5*scale, 30*scale)
			time.Sleep(5 * time.Second)
			// In a minute, each instance renews its items.
			waiting, waited := costOf(rdb, func() { time.Sleep(time.Minute) })
			writing, wrote := costOf(rdb, func() {
				for n := range writes {
					must(0, writer.Table("t0").Where("id = ?", 1+n%100).Update("stock", gorm.Expr("stock + 1")).Error)
					time.Sleep(10 * time.Millisecond) // so that each instance hears of each write by itself
				}
			})
			for i := range costNames {
				idle[size][i] = waiting[i] / waited
				write[size][i] = (writing[i] - idle[size][i]*wrote) / writes
			}
		})
	}
	for i, name := range costNames {
		fmt.Printf("%-25s idle, a second: %7.0f and %7.0f, ratio %4.1f; a write: %6.0f and %6.0f, ratio %4.1f\n",
			name, idle[0][i], idle[1][i], idle[1][i]/idle[0][i], write[0][i], write[1][i], write[1][i]/write[0][i])
	}
}
