package shop

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"time"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/cacheaside"
)

// installation is a table of one row, whose random ID tells this database from any other.
type installation struct {
	ID string
}

// Database is the shop's SQLite file. It counts every query of the products table that GORM runs, whether for a
// handler or for the cache.
type Database struct {
	*gorm.DB
	id string
	// pool stands in for a small pool of connections: a query holds a place in it during its delay. It may be nil.
	pool chan struct{}

	mu                     sync.Mutex // guards the counts below
	queries, running, peak int64
}

// OpenDatabase opens or creates the file, and migrates it. The delay is added to each product query.
func OpenDatabase(file string, delay time.Duration) (*Database, error) {
	// Several processes may share the file: writers queue, and never block readers.
	dsn := "file:" + (&url.URL{Path: file}).EscapedPath() +
		"?_journal_mode=WAL&_busy_timeout=30000&_txlock=immediate&_foreign_keys=1"
	config := func() *gorm.Config { return &gorm.Config{Logger: logger.Discard, TranslateError: true} }
	db, err := gorm.Open(sqlite.Open(dsn), config())
	// SQLite does not queue the switch to WAL, so processes that start together take turns here.
	for try := 0; err != nil && strings.Contains(err.Error(), "locked") && try < 100; try++ {
		time.Sleep(20 * time.Millisecond)
		db, err = gorm.Open(sqlite.Open(dsn), config())
	}
	if err != nil {
		return nil, err
	}
	d := &Database{DB: db}
	if err := errors.Join(d.limitConnections(), d.migrate(), d.countQueries(delay)); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Database) limitConnections() error {
	pool, err := d.DB.DB()
	if err == nil {
		pool.SetMaxOpenConns(32)
		pool.SetMaxIdleConns(32)
	}
	return err
}

func (d *Database) migrate() error {
	return d.Transaction(func(tx *gorm.DB) error {
		var this installation
		tablesErr := tx.AutoMigrate(&Brand{}, &Details{}, &Review{}, &this)
		journalErr := cacheaside.InstallJournal(tx)
		if err := errors.Join(tablesErr, journalErr); err != nil {
			return err
		}
		err := tx.Attrs(installation{ID: rand.Text()[:12]}).FirstOrCreate(&this).Error
		d.id = this.ID
		return err
	})
}

// Seed puts n products in the database if it has none.
func (d *Database) Seed(ctx context.Context, n int) error {
	categories := []string{"books", "games", "garden", "kitchen", "music", "shoes", "tools", "toys"}
	return d.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
		var some []int64
		if err := tx.Model(&Product{}).Limit(1).Pluck("id", &some).Error; err != nil || len(some) > 0 || n == 0 {
			return err
		}
		products := make([]Product, n)
		for i := range products {
			id := int64(i + 1)
			products[i] = Product{
				ID: id, SKU: fmt.Sprintf("SKU-%06d", id), Name: fmt.Sprint("Product ", id),
				Category: categories[i%len(categories)], Price: 100 + id*37%9900, Stock: 100,
			}
		}
		return errors.Join(tx.CreateInBatches(products, 500).Error, tx.Exec(seedSQL).Error)
	})
}

// seedSQL gives every product a brand, and the first 2,000 two tags and three reviews each.
const seedSQL = `
	INSERT OR IGNORE INTO brands (id, name) SELECT id, 'Brand ' || id FROM products WHERE id <= 50;
	INSERT OR IGNORE INTO tags (id, name) SELECT id, 'Tag ' || id FROM products WHERE id <= 20;
	INSERT OR IGNORE INTO authors (id, name) SELECT id, 'User ' || id FROM products WHERE id <= 500;
	UPDATE products SET brand_id = 1 + (id - 1) % 50;
	INSERT OR IGNORE INTO product_tags (product_id, tag_id) SELECT p.id, t.id FROM products p, tags t ` +
	`WHERE p.id <= 2000 AND (p.id - t.id) % 10 = 0;
	INSERT INTO reviews (product_id, author_id, text)
		SELECT p.id, a.id, 'A review of ' || p.name FROM products p, authors a ` +
	`WHERE p.id <= 2000 AND (p.id - a.id) % 167 = 0`

// countQueries registers the GORM callbacks that count product queries, and that add the delay to each.
func (d *Database) countQueries(delay time.Duration) error {
	count := func(tx *gorm.DB, change int64) bool {
		if tx.Statement.Table != "products" {
			return false
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		d.queries += max(change, 0)
		d.running += change
		d.peak = max(d.peak, d.running)
		return true
	}
	before := func(tx *gorm.DB) {
		if count(tx, 1) {
			d.wait(tx.Statement.Context, delay)
		}
	}
	after := func(tx *gorm.DB) { count(tx, -1) }
	return errors.Join(
		d.Callback().Query().Before("gorm:query").Register("shop:begin", before),
		d.Callback().Query().After("gorm:query").Register("shop:end", after),
		d.Callback().Row().Before("gorm:row").Register("shop:begin", before),
		d.Callback().Row().After("gorm:row").Register("shop:end", after),
	)
}

// SetPool lets only size product queries wait out their delay at once, or any number if size is 0. Call it before
// the first query.
func (d *Database) SetPool(size int) {
	if size > 0 {
		d.pool = make(chan struct{}, size)
	}
}

func (d *Database) wait(ctx context.Context, delay time.Duration) {
	if d.pool != nil {
		select {
		case d.pool <- struct{}{}:
			defer func() { <-d.pool }()
		case <-ctx.Done():
			return // the query will fail with the context's error
		}
	}
	time.Sleep(delay)
}

// Queries returns the product queries so far, and the most that ran at once.
func (d *Database) Queries() (total, peak int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.queries, d.peak
}

// ResetPeak forgets the earlier peak, so that Queries reports the most queries at once from here on.
func (d *Database) ResetPeak() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.peak = d.running
}

// Close closes the file.
func (d *Database) Close() error {
	pool, err := d.DB.DB()
	if err != nil {
		return err
	}
	return pool.Close()
}
