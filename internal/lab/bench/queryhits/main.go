// Command queryhits prints how many hits a second a Query gets from 64 goroutines.
// It uses only what the last release offers, so that it can be built against that too.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

type row struct {
	ID                  int64
	SKU, Name, Category string
	Price, Stock        int64
	Active              bool
	UpdatedAt           time.Time
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func main() {
	const keys = 100
	addr, size := flag.String("redis", "", "its address"), flag.Int("rows", 1, "in each entry")
	flag.Parse()
	ctx, db := context.Background(), must(gorm.Open(sqlite.Open("file:/rows?vfs=memdb")))
	rows := make([]row, keys+*size+1)
	for i := range rows {
		rows[i] = row{int64(i + 1), fmt.Sprint("SKU-", i), fmt.Sprint("A product called ", i), "garden", int64(i), 42, true, time.Now().UTC()}
	}
	must(0, db.AutoMigrate(&row{}))
	must(0, db.Create(rows).Error)
	cache := must(cacheaside.Open(db, redis.NewClient(&redis.Options{Addr: *addr}), cacheaside.Options{Prefix: rand.Text(), Budget: time.Minute}))
	defer cache.Close()
	list := must(cacheaside.Query(cache, "list", func(tx *gorm.DB, price int) (rows []row, err error) {
		err = tx.Where("price >= ?", price).Order("price").Limit(*size).Find(&rows).Error
		return rows, err
	}, cacheaside.Policy{}))
	must(0, cache.Ready(ctx))
	for range 2 { // a write comes after the loads, so that each hit must check all its rows
		must(0, db.Model(&rows[len(rows)-1]).Update("name", "changed").Error)
		for key := range keys {
			must(list.Get(ctx, key))
		}
	}

	var stop atomic.Bool
	var readers sync.WaitGroup
	before, began := list.Stats().Hits, time.Now()
	time.AfterFunc(time.Second, func() { stop.Store(true) })
	for i := range 64 {
		readers.Go(func() {
			for key := 37 * i; !stop.Load(); key++ {
				must(list.Get(ctx, key%keys))
			}
		})
	}
	readers.Wait()
	fmt.Print(float64(list.Stats().Hits-before) / time.Since(began).Seconds())
}
