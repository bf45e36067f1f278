// Package shop is a small shop on Gin, GORM and SQLite, written to be copied.
//
// Start in shop.go, which holds all the set-up of ginshield but for InstallJournal in Database.migrate. Shop.open
// makes the Guard and the cache, Shop.declareLookups says what is cached, and Shop.route puts the limits in front
// of the handlers. The handlers have no invalidation code, since writes through GORM invalidate the cache by
// themselves.
package shop

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/promtext"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/middleware/pagecache"
	"github.com/ginshield/ginshield/ratelimit"
)

// Config holds the shop's settings. The flags in example/main.go describe them.
type Config struct {
	DBFile             string
	DBDelay            time.Duration
	DBPool             int
	Products           int
	Redis              *redis.Client // nil: in process
	IPLimit, UserLimit ratelimit.Limit
	BanAfter           int
	TrustedProxies     []string
	AdminToken         string
	TTL                time.Duration
	Logger             *slog.Logger // nil: slog.Default()
}

// Shop is the running application.
type Shop struct {
	Router *gin.Engine
	Admin  *gin.RouterGroup // /admin, behind the admin token
	DB     *Database
	Guard  *middleware.Guard
	Cache  *cacheaside.Cache
	ByID   *cacheaside.Lookup[Product, int64]

	bySKU       *cacheaside.Lookup[Product, string]
	shelves     *cacheaside.Lookup[[]Product, string]
	reviews     *cacheaside.Lookup[[]Review, int64]
	reviewCount *cacheaside.Lookup[int64, int64]
	catalog     *cacheaside.Lookup[[]Product, int]
	searches    cacheaside.Scope

	metrics  promtext.Provider // in your program, the OpenTelemetry SDK's provider
	started  time.Time
	requests Tally
	ready    atomic.Bool
	closers  []func() error
}

// New opens the database, fills it if it is empty, and sets up the routes.
func New(ctx context.Context, cfg Config) (*Shop, error) {
	if cfg.Products < 0 || cfg.BanAfter < 0 || cfg.DBDelay < 0 || cfg.DBPool < 0 {
		return nil, fmt.Errorf("products %d, ban-after %d, db-delay %v and db-pool %d must not be negative",
			cfg.Products, cfg.BanAfter, cfg.DBDelay, cfg.DBPool)
	}
	if cfg.Products > 10_000_000 || cfg.DBFile == ":memory:" {
		return nil, fmt.Errorf("products %d in %s: want at most 10,000,000, in a file", cfg.Products, cfg.DBFile)
	}
	s := &Shop{started: time.Now()}
	if err := s.open(ctx, cfg); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.route(cfg)
	go func() { s.ready.Store(s.Cache.Ready(ctx) == nil) }()
	return s, nil
}

func (s *Shop) open(ctx context.Context, cfg Config) (err error) {
	s.Guard, err = middleware.New(cfg.Redis, middleware.Options{
		TrustedProxies: cfg.TrustedProxies,
		User:           middleware.UserFromContext(userKey),
		AutoBan:        blacklist.AutoBan{Strikes: cfg.BanAfter},
		Logger:         cfg.Logger,
		MeterProvider:  &s.metrics,
	})
	if err != nil {
		return err
	}
	s.closers = append(s.closers, s.Guard.Close)

	s.DB, err = OpenDatabase(cfg.DBFile, cfg.DBDelay)
	if err != nil {
		return fmt.Errorf("database %s: %w", cfg.DBFile, err)
	}
	s.DB.SetPool(cfg.DBPool)
	s.closers = append(s.closers, s.DB.Close)

	s.Cache, err = cacheaside.Open(s.DB.DB, cfg.Redis, cacheaside.Options{
		Prefix:        "ginshield:" + s.DB.id, // shops on different files may share a Redis
		Logger:        cfg.Logger,
		MeterProvider: &s.metrics,
	})
	if err != nil {
		return err
	}
	s.closers = append(s.closers, s.Cache.Close)

	if err := s.DB.Seed(ctx, cfg.Products); err != nil {
		return fmt.Errorf("seeding %s: %w", cfg.DBFile, err)
	}
	// Triggers make other programs' writes invalidate the cache too. They are installed after the seed, or they
	// would put each seeded row in the journal.
	err = cacheaside.InstallTriggers(s.DB.DB, &Product{}, &Brand{}, &Tag{}, "product_tags", &Review{}, &Author{})
	if err != nil {
		return err
	}
	return s.declareLookups(cfg)
}

func (s *Shop) declareLookups(cfg Config) (err error) {
	policy := cacheaside.Policy{
		TTL:     cfg.TTL,
		Refresh: cacheaside.InBackground,
		Bloom:   cacheaside.Bloom{Keys: max(2*cfg.Products, 100_000), NeverLags: true},
		HotKeys: 10,
		Near:    cacheaside.NearHot, // so a hot product may lag another instance's write, by less than a second
	}
	s.ByID, err = cacheaside.ByID[Product, int64](s.Cache, policy)
	if err != nil {
		return err
	}
	s.bySKU, err = cacheaside.ByColumn[Product, string](s.Cache, "sku", policy)
	if err != nil {
		return err
	}
	var errs [5]error
	policy = cacheaside.Policy{TTL: cfg.TTL}
	s.reviews, errs[0] = cacheaside.Query(s.Cache, "reviews", LoadReviews, policy)
	s.reviewCount, errs[1] = cacheaside.Query(s.Cache, "review-count", LoadReviewCount, policy)
	s.shelves, errs[2] = cacheaside.Query(s.Cache, "shelf", LoadShelf, policy)
	s.catalog, errs[3] = cacheaside.Query(s.Cache, "catalog", LoadCatalog, policy)
	// Searches are not cached. They have a scope so that they still show in the cache's figures for each query.
	s.searches, errs[4] = s.Cache.NewScope(cacheaside.Rules{Except: []string{"products"}})
	return errors.Join(errs[:]...)
}

func (s *Shop) route(cfg Config) {
	gin.SetMode(gin.ReleaseMode)
	s.Router = gin.New()
	s.Router.UseRawPath = true // a sku may hold an escaped slash
	s.Router.Use(gin.Recovery())
	s.Router.GET("/healthz", s.health)
	s.Router.GET("/metrics", gin.WrapH(&s.metrics))

	public := s.Router.Group("",
		s.countByLayer,
		s.Guard.Blacklist(),
		s.Guard.PerIP("ip", cfg.IPLimit),
		identify,
		s.Guard.Limit(middleware.Rule{
			Name: "user", By: middleware.ByUser, Limits: []ratelimit.Limit{cfg.UserLimit}, Skip: anonymous,
		}),
	)
	admin := requireToken(cfg.AdminToken)
	pages := pagecache.New(s.Cache)
	public.GET("/products", s.listProducts)
	public.GET("/products/search", s.Guard.Shed(signedInFirst), s.searchProducts) // the one read that is not cached
	public.GET("/products/:id", s.getProduct)
	public.GET("/products/sku/:sku", s.getProductBySKU)
	public.GET("/products/:id/details", pages.Public(cacheaside.Policy{TTL: cfg.TTL}), s.getDetails)
	public.GET("/products/:id/reviews", aboutProduct(s, s.reviews))
	public.GET("/products/:id/reviews/count", aboutProduct(s, s.reviewCount))
	public.GET("/catalog", s.getCatalog)
	public.POST("/products/:id/buy", requireUser, s.buyProduct)
	public.POST("/products/:id/reviews", requireUser, s.createReview)
	public.GET("/me", requireUser, me)
	public.PATCH("/me", requireUser, s.renameAuthor)
	public.POST("/products", admin, s.createProduct)
	public.PATCH("/products/:id", admin, s.updateProduct)
	public.DELETE("/products/:id", admin, s.deleteProduct)

	s.Admin = s.Router.Group("/admin", admin)
	s.Admin.GET("/stats", s.stats)
	s.Guard.MountAdmin(s.Admin)
}

func (s *Shop) health(c *gin.Context) {
	if !s.ready.Load() {
		fail(c, http.StatusServiceUnavailable, "the filters are being built")
		return
	}
	c.String(http.StatusOK, "ok\n")
}

// Close releases what New opened, last first.
func (s *Shop) Close() (err error) {
	for i := len(s.closers) - 1; i >= 0; i-- {
		err = errors.Join(err, s.closers[i]())
	}
	return err
}
