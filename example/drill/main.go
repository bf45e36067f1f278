// Command drill shows what ginshield keeps from the database. It starts the shop
// in its own process, sends it five bursts over loopback, with and without
// ginshield, and prints what it measured. It cannot be aimed at another server.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/example/burst"
	"github.com/ginshield/ginshield/example/shop"
)

func main() {
	redisURL := flag.String("redis", "", "a redis:// URL for the shop to use (default: in process)")
	flag.Parse()
	if err := run(*redisURL); err != nil {
		fmt.Fprintln(os.Stderr, "drill:", err)
		os.Exit(1)
	}
}

func run(redisURL string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	var rdb *redis.Client
	if redisURL != "" {
		opts, err := shop.ParseRedisURL(redisURL)
		if err != nil {
			return fmt.Errorf("-redis: %w", err)
		}
		rdb = redis.NewClient(opts)
		defer rdb.Close()
		// The shop would carry on without Redis, and the table would not show the set-up that was asked for.
		if err := rdb.Ping(ctx).Err(); err != nil {
			return fmt.Errorf("-redis: %w", err)
		}
	}
	dir, err := os.MkdirTemp("", "drill")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	printIntroduction(os.Stdout)
	var all []comparison
	for _, b := range burst.All() {
		fmt.Printf("Sending %s ", b.Title)
		c := comparison{plain: row{burst: b}, shielded: row{burst: b, shielded: true}}
		for _, r := range []*row{&c.plain, &c.shielded} {
			progress := func(float64) { fmt.Print(".") }
			if err := r.measure(ctx, filepath.Join(dir, "shop.db"), rdb, progress); err != nil {
				return err
			}
		}
		fmt.Println()
		all = append(all, c)
	}
	printReport(os.Stdout, all)
	return nil
}
