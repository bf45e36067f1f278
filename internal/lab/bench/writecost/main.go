// Command writecost prints the microseconds that the plugin adds to an update by key, on a table with a
// ByID lookup. It uses only what the last release offers, so that it can be built against that too.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

var rows = flag.Int("rows", 500, "to update in each of five passes")

type row struct{ ID, Stock int64 }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func open(file string) *gorm.DB {
	db := must(gorm.Open(sqlite.Open(file + "?_journal_mode=WAL&_sync=OFF")))
	must(0, db.AutoMigrate(&row{}))
	must(0, db.Create(make([]row, *rows)).Error)
	return db
}

// updateAll times writes that follow each other at once, so that work which one leaves behind counts against the next.
func updateAll(db *gorm.DB) (times []time.Duration) {
	for id := 1; id <= *rows; id++ {
		began := time.Now()
		must(0, db.Model(&row{}).Where("id = ?", id).Update("stock", gorm.Expr("stock - 1")).Error)
		times = append(times, time.Since(began))
	}
	return times
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}

func main() {
	addr := flag.String("redis", "", "its address")
	flag.Parse()
	dir := must(os.MkdirTemp("", "writecost"))
	defer os.RemoveAll(dir)
	plain, watched := open(filepath.Join(dir, "plain")), open(filepath.Join(dir, "watched"))
	cache := must(cacheaside.Open(watched, redis.NewClient(&redis.Options{Addr: *addr}), cacheaside.Options{Prefix: rand.Text(), Budget: time.Minute}))
	defer cache.Close()
	must(cacheaside.ByID[row, int64](cache, cacheaside.Policy{}))
	must(0, cache.Ready(context.Background()))
	var without, with []time.Duration
	for range 5 {
		without, with = append(without, updateAll(plain)...), append(with, updateAll(watched)...)
	}
	fmt.Print((median(with) - median(without)).Microseconds())
}
