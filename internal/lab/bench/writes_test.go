package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func BenchmarkWrite(b *testing.B) {
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	mariaDB := servers.MariaDB(b)
	for name, database := range map[string]cachetest.Database{
		"SQLite":     testutil.SQLite,
		"PostgreSQL": servers.Postgres(b),
		"MariaDB":    mariaDB,
	} {
		connect := database(b)
		var handles [5]*gorm.DB
		for i := range handles {
			handles[i] = testutil.Connect(b, connect(), gorm.Config{})
			if i == 0 {
				cachetest.Seed(b, handles[0], 1000)
				continue
			}
			cache := cachetest.Open(b, handles[i], rdb, cacheaside.Options{Prefix: fmt.Sprint(name, i)})
			switch i {
			case 2:
				must(cacheaside.ByID[cachetest.Item, int64](cache, cacheaside.Policy{}))
			case 3:
				must(cacheaside.ByColumn[cachetest.Item, string](cache, "sku", cacheaside.Policy{}))
			case 4:
				must(must(cacheaside.Query(cache, "shelf", func(tx *gorm.DB, category string) (rows []item, err error) {
					err = tx.Where("category = ?", category).Order("id DESC").Limit(20).Find(&rows).Error
					return rows, err
				}, forAnHour)).Get(b.Context(), "c1"))
			}
		}
		var times [len(handles)][]time.Duration
		for n := range 2000 {
			for i, db := range handles {
				began := time.Now()
				oneRow := db.Model(&cachetest.Item{}).Where("id = ?", 1+n%1000)
				must(0, oneRow.Update("stock", gorm.Expr("stock - 1")).Error)
				times[i] = append(times[i], time.Since(began).Round(time.Microsecond))
			}
		}
		fmt.Printf("%-10s one UPDATE: plain GORM %v, table not cached %v, ByID %v, ByID and ByColumn %v, a Query %v\n",
			name, median(times[0]), median(times[1]), median(times[2]), median(times[3]), median(times[4]))
	}
}

type order struct {
	ID, ItemID, Buyer int64
}

// distantServers is PostgreSQL and Redis behind relays, with one handle that has no cache and two that have one each.
type distantServers struct {
	plain, writer, reader *gorm.DB // the last two have cached scopes
	database, redis       *servers.Relay
	roundTrip             func() // to Redis
}

func newDistantServers(b *testing.B, database gorm.Dialector) distantServers {
	config := must(pgx.ParseConfig(database.(*postgres.Dialector).DSN))
	s := distantServers{
		database: servers.NewRelay(b, net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port)))),
		redis:    servers.NewRelay(b, testutil.Redis(b).Addr),
	}
	config.DialFunc = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", s.database.Addr)
	}
	connect := func() *gorm.DB {
		pool := stdlib.OpenDB(*config)
		db := testutil.Connect(b, postgres.New(postgres.Config{Conn: pool}), gorm.Config{})
		pool.SetMaxOpenConns(16)
		pool.SetMaxIdleConns(16)
		return db
	}
	s.plain = connect()
	cachetest.Seed(b, s.plain, 1000)
	must(0, s.plain.AutoMigrate(&order{}))
	for _, cached := range []**gorm.DB{&s.writer, &s.reader} {
		db, rdb := connect(), testutil.Client(b, s.redis.Addr)
		*cached = cachetest.Open(b, db, rdb, cacheaside.Options{}).Scope(forAnHour).On(db)
		must(0, (*cached).Take(&item{}, 2).Error)
		s.roundTrip = func() { must(rdb.Ping(b.Context()).Result()) }
	}
	return s
}

// whileReading runs work while the other instance keeps reading a row, so often that its read lease never runs out.
func (s distantServers) whileReading(work func()) {
	var done atomic.Bool
	var reader sync.WaitGroup
	reader.Go(func() {
		for ; !done.Load(); time.Sleep(time.Millisecond / 2) {
			must(0, s.reader.Take(&item{}, 2).Error)
		}
	})
	work()
	done.Store(true)
	reader.Wait()
}

// BenchmarkFlashSale has 64 writers of one row, while another instance reads.
func BenchmarkFlashSale(b *testing.B) {
	s := newDistantServers(b, servers.Postgres(b)(b)())
	update := func(db *gorm.DB) { restock(db, "id = ?", 1) }
	sale := func(db *gorm.DB) {
		must(0, db.Transaction(func(tx *gorm.DB) error {
			update(tx)
			return tx.Create(&order{ItemID: 1, Buyer: rand.Int64N(1000)}).Error
		}))
	}
	run := func(name string, write func(*gorm.DB)) {
		var rates [2][]float64
		var ratios []float64
		s.whileReading(func() {
			for turn := range 5 {
				for side, db := range []*gorm.DB{s.writer, s.plain} {
					writes, seconds := throughput(64, time.Second, func(*rand.Rand) func() {
						return func() { write(db) }
					})
					rates[side] = append(rates[side], writes/seconds)
				}
				ratios = append(ratios, rates[0][turn]/rates[1][turn])
			}
		})
		fmt.Printf("%-52s %5.0f/s, without the cache %5.0f/s, ratio %.2f\n",
			name, median(rates[0]), median(rates[1]), median(ratios))
	}
	s.redis.Delay(2 * time.Millisecond)
	run("an update, Redis 2 ms away", update)

	s.redis.Delay(time.Millisecond)
	s.database.Delay(time.Millisecond)
	run("a sale, both 1 ms away, orders not cached", sale)
	must(0, s.reader.Where("buyer = ?", 1).Find(&[]order{}).Error)
	run("a sale, both 1 ms away, orders cached by buyer", sale)
	must(0, s.reader.Take(&order{}, 1).Error)
	run("a sale, both 1 ms away, orders cached by id too", sale)
}

// BenchmarkWriteLatency has one writer, with Redis 1 ms away.
func BenchmarkWriteLatency(b *testing.B) {
	s := newDistantServers(b, servers.Postgres(b)(b)())
	s.redis.Delay(time.Millisecond)
	run := func(name string) {
		var cached, plain, trips []time.Duration
		for n := range 1000 {
			cached = append(cached, timed(func() { restock(s.writer, "id = ?", 3+n%900) }))
			plain = append(plain, timed(func() { restock(s.plain, "id = ?", 3+n%900) }))
			trips = append(trips, timed(s.roundTrip))
		}
		added := median(cached) - median(plain)
		fmt.Printf("%-26s a write takes %v more than %v, or %.2f round trips of %v\n",
			name, added, median(plain), float64(added)/float64(median(trips)), median(trips))
	}
	run("while nobody else reads")
	s.whileReading(func() { run("beside a reading instance") })
}
