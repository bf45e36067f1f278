// Command example runs a small shop that ginshield protects. The shop itself is
// in ./shop, and this file is its flags and its server.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/example/live"
	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/ratelimit"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "shop:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	cfg := shop.Config{TTL: 10 * time.Minute}
	addr := flag.String("addr", "127.0.0.1:8080", "address to listen on")
	redisURL := flag.String("redis", "", "a redis:// URL (default: in process)")
	proxies := flag.String("trusted-proxies", "", "addresses and CIDRs whose X-Forwarded-For counts, with commas")
	flag.StringVar(&cfg.DBFile, "db", "", "SQLite file (default: a temporary one)")
	flag.IntVar(&cfg.Products, "products", 10_000, "rows to put in an empty database")
	flag.TextVar(&cfg.IPLimit, "ip-limit", ratelimit.PerSecond(100),
		"`limit` for each address, such as 100/s, 30/m or 5/h")
	flag.TextVar(&cfg.UserLimit, "user-limit", ratelimit.PerMinute(600), "`limit` for each signed-in user")
	flag.IntVar(&cfg.BanAfter, "ban-after", 1000, "refusals within a minute that earn a ban; 0 turns it off")
	flag.StringVar(&cfg.AdminToken, "admin-token", "", "bearer token of the admin routes (default: random)")
	flag.DurationVar(&cfg.DBDelay, "db-delay", 0, "added to each product query, to stand in for a busy database")
	flag.IntVar(&cfg.DBPool, "db-pool", 0,
		"product queries that can wait out -db-delay at once, to stand in for a small pool (default: any number)")
	flag.Parse()
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}

	cfg.TrustedProxies = strings.FieldsFunc(*proxies, func(r rune) bool { return r == ',' || r == ' ' })
	if cfg.AdminToken == "" {
		cfg.AdminToken = rand.Text()
	}
	if cfg.DBFile == "" {
		dir, err := os.MkdirTemp("", "shop")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		cfg.DBFile = filepath.Join(dir, "shop.db")
	}
	if *redisURL != "" {
		opts, err := shop.ParseRedisURL(*redisURL)
		if err != nil {
			return fmt.Errorf("-redis: %w", err)
		}
		cfg.Redis = redis.NewClient(opts)
		defer cfg.Redis.Close()
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", *addr)
	if err != nil {
		return err
	}
	defer listener.Close()
	s, err := shop.New(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	live.Mount(ctx, s)

	printWelcome("http://"+listener.Addr().String(), cfg.AdminToken)
	return serve(ctx, listener, s.Router)
}

// serve runs until ctx ends, and then lets the requests in progress finish.
func serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       time.Minute, // a blocklist may be large
		WriteTimeout:      2 * time.Minute,
		IdleTimeout:       time.Minute,
		MaxHeaderBytes:    64 << 10,
	}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	return server.Shutdown(grace)
}

func printWelcome(base, token string) {
	fmt.Printf(`The shop is open. Admin token: %[2]s

  Live page:  %[1]s/#token=%[3]s

  curl -i %[1]s/products/1
  curl -i %[1]s/products/999999999
  curl -X POST -H 'Authorization: Bearer user-1' %[1]s/products/1/buy
  curl -X PATCH -H 'Authorization: Bearer %[2]s' -d '{"price": 1}' %[1]s/products/1
  curl -H 'Authorization: Bearer %[2]s' %[1]s/admin/stats

`, base, token, url.QueryEscape(token))
}
