package main

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/burst"
	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/ratelimit"
)

const (
	products  = 10_000
	queryTime = 20 * time.Millisecond
	banAfter  = 1000
	// crowdPool is the database's connections during the crowd. They can serve a fifth of its requests.
	crowdPool = 4
	// ttl ends inside a burst, so the entries that the burst reads really expire.
	ttl = burst.Length / 2
)

var ipLimit = ratelimit.PerSecond(100)

// row is a line of the report: the result of one burst against one fresh shop.
type row struct {
	burst    burst.Burst
	shielded bool
	burst.Result
	queries, peak int64
}

// measure starts a shop, with or without ginshield, sends it the row's burst, and fills in the row.
func (r *row) measure(ctx context.Context, file string, rdb *redis.Client, progress func(float64)) error {
	pool := 0
	if r.burst.Crowd {
		pool = crowdPool
	}
	if !r.shielded {
		db, err := shop.OpenDatabase(file, queryTime)
		if err != nil {
			return err
		}
		db.SetPool(pool)
		err = db.Seed(ctx, products)
		if err == nil {
			r.send(ctx, bare(db), db, progress)
		}
		return errors.Join(err, ctx.Err(), db.Close())
	}
	s, err := shop.New(ctx, shop.Config{
		DBFile: file, DBDelay: queryTime, DBPool: pool, Products: products, Redis: rdb, TTL: ttl,
		IPLimit: ipLimit, UserLimit: ipLimit, BanAfter: banAfter, AdminToken: rand.Text(),
		TrustedProxies: []string{"127.0.0.1", "::1"}, // the drill speaks for its clients
		Logger:         slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return err
	}
	err = s.Cache.Ready(ctx)
	if err == nil {
		_, err = s.ByID.Warm(ctx, cacheaside.WarmUp[int64]{Keys: r.burst.WarmIDs()})
	}
	if err == nil {
		r.send(ctx, s.Router, s.DB, progress)
	}
	return errors.Join(err, ctx.Err(), s.Close())
}

// bare returns the two routes that the bursts use, as they would be without ginshield.
func bare(db *shop.Database) http.Handler {
	gin.SetMode(gin.ReleaseMode)
	router := gin.New()
	router.GET("/products/:id", func(c *gin.Context) {
		var product shop.Product
		switch err := db.Take(&product, "id = ?", c.Param("id")).Error; {
		case err == nil:
			c.JSON(http.StatusOK, product)
		case errors.Is(err, gorm.ErrRecordNotFound):
			c.Status(http.StatusNotFound)
		default:
			c.Status(http.StatusInternalServerError)
		}
	})
	router.GET("/products/search", func(c *gin.Context) {
		if found, err := shop.Search(db.WithContext(c.Request.Context()), c.Query("q")); err != nil {
			c.Status(http.StatusInternalServerError)
		} else {
			c.JSON(http.StatusOK, found)
		}
	})
	return router
}

// send serves handler on loopback, sends it the row's burst, and records the result and the database's queries.
func (r *row) send(ctx context.Context, handler http.Handler, db *shop.Database, progress func(float64)) {
	server := httptest.NewServer(handler) // on loopback
	defer server.Close()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 200}}
	defer client.CloseIdleConnections()

	db.ResetPeak()
	before, _ := db.Queries()
	r.Result = r.burst.Run(ctx, func(ctx context.Context, from netip.Addr, path string) (int, error) {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL+path, nil)
		if err != nil {
			return 0, err
		}
		request.Header.Set("X-Forwarded-For", from.String())
		response, err := client.Do(request)
		if err != nil {
			return 0, err
		}
		defer response.Body.Close()
		_, err = io.Copy(io.Discard, response.Body)
		return response.StatusCode, err
	}, progress)
	r.queries, r.peak = db.Queries()
	r.queries -= before
}
