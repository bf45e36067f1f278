package querytest

import (
	"errors"
	"sync/atomic"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func byID(tx *gorm.DB) *gorm.DB { return tx.Order("id") }

const (
	newProduct = "INSERT INTO products (name, category, price) VALUES ('new', 'desks', 5000)"
	softDelete = "SET deleted_at = CURRENT_TIMESTAMP WHERE "
)

// precision lists queries, each with writes that must leave it cached (stays) and writes that change it (reloads).
var precision = map[string]struct {
	load           Loader
	stays, reloads []string
}{
	"a product with preloads": {
		Finding[Product](func(tx *gorm.DB) *gorm.DB {
			return tx.Preload("Brand").Preload("Tags", byID).Where("id = ?", 7)
		}),
		[]string{
			"UPDATE products SET stock = 1, category = 'x' WHERE id = 8",
			"UPDATE brands SET name = 'x' WHERE id = 1",
			"UPDATE tags SET name = 'x' WHERE id = 3",
			"INSERT INTO product_tags (product_id, tag_id) VALUES (8, 1)",
			"DELETE FROM product_tags WHERE product_id = 8 AND tag_id = 1",
			newProduct,
			"INSERT INTO brands (name) VALUES ('x')",
			"INSERT INTO tags (name) VALUES ('x')",
			"DELETE FROM products WHERE id = 8",
		},
		[]string{
			"UPDATE products SET stock = 1 WHERE id = 7",
			"UPDATE brands SET name = 'y' WHERE id = 2",
			"UPDATE tags SET name = 'y' WHERE id = 2",
			"INSERT INTO product_tags (product_id, tag_id) VALUES (7, 3)",
			"DELETE FROM product_tags WHERE product_id = 7 AND tag_id = 1",
			"DELETE FROM tags WHERE id = 2",
			"DELETE FROM brands WHERE id = 2",
		},
	},
	"a count": {
		Finding[int64](func(tx *gorm.DB) *gorm.DB {
			return tx.Model(&Review{}).Select("count(*)").Where("product_id = ?", 7)
		}),
		[]string{
			"INSERT INTO reviews (product_id) VALUES (8)",
			"UPDATE reviews SET body = 'x' WHERE id = 1",
			"DELETE FROM reviews WHERE id = 13",
			"UPDATE reviews " + softDelete + "id = 14",
			"UPDATE reviews SET product_id = 9 WHERE id = 15",
		},
		[]string{
			"INSERT INTO reviews (product_id) VALUES (7)",
			"DELETE FROM reviews WHERE id = 1",
			"UPDATE reviews " + softDelete + "id = 2",
			"UPDATE reviews SET product_id = 8 WHERE id = 3",
			"UPDATE reviews SET product_id = 7 WHERE id = 15",
		},
	},
	"the newest reviews with their authors": {
		Finding[[]Review](func(tx *gorm.DB) *gorm.DB {
			return tx.Joins("Author").Where("product_id = ?", 7).Order("reviews.id DESC").Limit(10)
		}),
		[]string{
			"INSERT INTO reviews (product_id, author_id) VALUES (8, 1)", "INSERT INTO authors (name) VALUES ('x')",
			"UPDATE authors SET name = 'x' WHERE id = 4", "UPDATE reviews SET body = 'x' WHERE id = 1",
		},
		[]string{
			"INSERT INTO reviews (product_id) VALUES (7)",
			"UPDATE reviews SET body = 'x' WHERE id = 12",
			"UPDATE authors SET name = 'y' WHERE id = 1",
		},
	},
	"the newest of a category": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB {
			return tx.Where("category = ?", "lamps").Order("id DESC").Limit(20)
		}),
		[]string{
			newProduct,
			"UPDATE products SET stock = 0 WHERE id = 60",
			"UPDATE products " + softDelete + "id = 58",
			"DELETE FROM products WHERE id = 56",
			"UPDATE products SET category = 'chairs' WHERE id = 54",
			"UPDATE products SET stock = 0 WHERE id = 1",
		},
		[]string{
			"INSERT INTO products (name) VALUES ('a lamp by default')",
			"UPDATE products SET category = 'lamps' WHERE id = 60",
			"UPDATE products SET category = 'desks' WHERE id = 59",
			"UPDATE products SET stock = 0 WHERE id = 57",
		},
	},
	"the first page of all": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB { return tx.Order("id").Limit(10) }),
		[]string{"UPDATE products SET stock = 0 WHERE id = 45", "UPDATE products SET category = 'x' WHERE id = 45"},
		[]string{newProduct, "DELETE FROM products WHERE id = 2", "UPDATE products SET stock = 0 WHERE id = 3"},
	},
	"a later page": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB { return tx.Order("id").Offset(10).Limit(10) }),
		[]string{newProduct, "DELETE FROM products WHERE id = 45", "UPDATE products SET stock = 0 WHERE id = 3"},
		[]string{
			"DELETE FROM products WHERE id = 2",
			"INSERT INTO products (id) VALUES (2)",
			"UPDATE products SET id = -1 WHERE id = 50",
		},
	},
	"the last page": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB { return tx.Order("id").Offset(55).Limit(10) }),
		[]string{"UPDATE products SET stock = 0 WHERE id = 3"},
		[]string{"INSERT INTO products (id) VALUES (5000)"},
	},
	"the page before a key": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB { return tx.Where("id < ?", 5000).Order("id DESC").Limit(10) }),
		[]string{"DELETE FROM products WHERE id = 2"},
		[]string{"INSERT INTO products (id) VALUES (4000)", "DELETE FROM products WHERE id = 52"},
	},
	"some columns": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB {
			return tx.Select("id", "name").Where("category = ?", "lamps").Order("id")
		}),
		[]string{"UPDATE products SET stock = 0 WHERE id = 7"},
		[]string{"UPDATE products SET name = 'x' WHERE id = 7"},
	},
	"columns without the key": {
		Raw("SELECT name FROM products WHERE category = ? ORDER BY name", "lamps"),
		[]string{"UPDATE products SET stock = 0 WHERE id = 7", "UPDATE products SET name = 'x' WHERE id = 8"},
		[]string{"UPDATE products SET name = 'x' WHERE id = 7"},
	},
	"a range": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB { return tx.Where("price < ?", 100).Order("price, id") }),
		[]string{"UPDATE products SET name = 'x' WHERE id = 50"},
		[]string{
			"UPDATE products SET price = 1 WHERE id = 50",
			"INSERT INTO products (price) VALUES (2)",
			"DELETE FROM products WHERE id = 1",
		},
	},
	"an empty list": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB { return tx.Where("category = ?", "new") }),
		[]string{newProduct},
		[]string{"INSERT INTO products (category) VALUES ('new')"},
	},
	"another case": {
		Raw("SELECT id FROM products WHERE category = 'Lamps' ORDER BY id"),
		[]string{newProduct},
		[]string{"INSERT INTO products (category) VALUES ('lamps')"},
	},
	"a number as text": {
		Raw("SELECT id FROM reviews WHERE product_id = ? ORDER BY id", "7"),
		[]string{"INSERT INTO reviews (product_id) VALUES (8)"},
		[]string{"INSERT INTO reviews (product_id) VALUES (7)"},
	},
	"OR": {
		Raw("SELECT id FROM products WHERE category = 'lamps' OR brand_id = 3 ORDER BY id"),
		[]string{"UPDATE products SET stock = 0 WHERE id = 7"},
		[]string{
			"INSERT INTO products (category) VALUES ('lamps')",
			"INSERT INTO products (category, brand_id) VALUES ('desks', 3)",
		},
	},
	"NOT EXISTS": {
		Raw("SELECT id FROM products WHERE NOT EXISTS (SELECT * FROM reviews " +
			"WHERE reviews.product_id = products.id) ORDER BY id"),
		[]string{"UPDATE reviews SET body = 'x' WHERE id = 1"},
		[]string{"INSERT INTO reviews (product_id) VALUES (30)", "INSERT INTO reviews (product_id) VALUES (31)"},
	},
	"a subquery within a domain": {
		Raw("SELECT p.name, (SELECT count(*) FROM reviews r WHERE r.product_id = p.id) "+
			"FROM products p WHERE p.id = ?", 7),
		[]string{"INSERT INTO reviews (product_id) VALUES (8)"},
		[]string{"INSERT INTO reviews (product_id) VALUES (7)"},
	},
	"a filtering join": {
		Finding[[]Product](func(tx *gorm.DB) *gorm.DB {
			return tx.Joins("JOIN brands ON brands.id = products.brand_id").
				Where("brands.country = ?", "de").Order("products.id")
		}),
		[]string{"UPDATE brands SET name = 'x' WHERE id = 1", "UPDATE brands SET country = 'es' WHERE id = 3"},
		[]string{"UPDATE brands SET country = 'de' WHERE id = 2", "UPDATE brands SET country = 'fr' WHERE id = 1"},
	},
	"a page with an offset": {
		Raw("SELECT id FROM reviews WHERE product_id = 7 ORDER BY id LIMIT 3 OFFSET 5"),
		[]string{"DELETE FROM reviews WHERE id = 13"},
		[]string{
			"DELETE FROM reviews WHERE id = 1",
			"UPDATE reviews SET product_id = 9 WHERE rating = 2 AND product_id < 8",
		},
	},
	"a loader's own transaction": {
		func(db *gorm.DB) (answer string, err error) {
			err = db.Transaction(func(tx *gorm.DB) error {
				answer = cachetest.Must(Raw("SELECT * FROM brands WHERE id = 1")(tx))
				answer += cachetest.Must(Raw("SELECT * FROM tags WHERE id = 1")(tx))
				return nil
			})
			return answer, err
		},
		[]string{"UPDATE tags SET name = 'x' WHERE id = 2"},
		[]string{"UPDATE tags SET name = 'x' WHERE id = 1", "UPDATE brands SET name = 'x' WHERE id = 1"},
	},
}

// Precision checks which writes reload which queries. In a deployment that tracks only whole tables, it checks only
// the writes that must cause a reload.
func Precision(t *testing.T, database cachetest.Database, d Deployment) {
	wholeTables := d.Redis == nil && d.Options.Memcached != nil
	for name, c := range precision {
		t.Run(name, func(t *testing.T) {
			s := NewStore(t, database, d, 60)
			var duringLoad atomic.Pointer[string]
			page := s.Page(t, func(tx *gorm.DB) (string, error) {
				answer, err := c.load(tx)
				if write := duringLoad.Swap(nil); write != nil {
					cachetest.Check(t, Exec(s.Writer(), *write))
				}
				return answer, err
			})
			page.Reloads()
			page.Reloads() // a loader that has its own transaction is cached from its second load on
			if !wholeTables {
				page.StaysAfter(c.stays...)
			}
			last := len(c.reloads) - 1
			page.ReloadsAfter(c.reloads[:last]...)

			cachetest.Check(t, page.Invalidate(t.Context(), 0))
			duringLoad.Store(&c.reloads[last])
			cachetest.Must(page.Get(t.Context(), 0))
			if !page.Reloads() {
				t.Errorf("a load that %s overtook was cached", c.reloads[last])
			}
			page.AwaitHit()
			if whole := page.Stats().WholeTables; len(whole) > 0 {
				t.Error(whole)
			}
		})
	}
	t.Run("other lookups", func(t *testing.T) { testOtherLookups(t, NewStore(t, database, d, 60), wholeTables) })
	if !wholeTables {
		t.Run("Save", func(t *testing.T) { testSave(t, NewStore(t, database, d, 60)) })
	}
}

// testSave has writes assign columns the values that they have.
func testSave(t *testing.T, s *Store) {
	var product Product
	var review Review
	cachetest.Check(t, errors.Join(s.Truth.Take(&product, 13).Error, s.Truth.Take(&review, 3).Error))
	for _, name := range []string{"the newest of a category", "the first page of all", "a count"} {
		page := s.Page(t, precision[name].load)
		page.AwaitHit()
		product.Stock++
		review.Body = name
		cachetest.Check(t, errors.Join(s.Writer().Save(&product).Error, s.Writer().Save(&review).Error,
			s.Writer().Model(&Product{}).Where("id = ?", 13).Updates(Product{ID: 13, Name: name}).Error))
		if page.Reloads() {
			t.Errorf("%s was reloaded", name)
		}
		review.ProductID = 7 + 8 - review.ProductID
		cachetest.Check(t, s.Writer().Save(&review).Error)
		if page.Reloads() != (name == "a count") {
			t.Errorf("%s, after a review has moved", name)
		}
	}
}

// testOtherLookups has a loader get hits from other lookups, and so run no SQL of its own.
func testOtherLookups(t *testing.T, s *Store, wholeTables bool) {
	brands := cachetest.Must(cacheaside.ByID[Brand, int64](s.Cache, s.Policy))
	count := s.Page(t, precision["a count"].load)
	page := s.Page(t, func(tx *gorm.DB) (string, error) {
		brand := cachetest.Must(brands.Get(tx.Statement.Context, 1))
		return brand.Name + cachetest.Must(count.Get(tx.Statement.Context, 0)), nil
	})
	page.load = func(tx *gorm.DB) (name string, err error) {
		err = tx.Raw("SELECT name FROM brands WHERE id = 1").Scan(&name).Error
		return name + cachetest.Must(count.load(tx)), err
	}
	cachetest.Must(brands.Get(t.Context(), 1))
	count.Reloads()
	page.Reloads()
	if brands.Stats().Hits != 1 || count.Stats().Hits != 1 {
		t.Errorf("the loader got no hits: %+v, %+v", brands.Stats(), count.Stats())
	}
	page.ReloadsAfter("UPDATE brands SET name = 'y' WHERE id = 1", "INSERT INTO reviews (product_id) VALUES (7)")
	if wholeTables {
		return
	}
	page.StaysAfter("UPDATE brands SET name = 'x' WHERE id = 2", "INSERT INTO reviews (product_id) VALUES (8)")
	for write, invalidate := range map[string]func() error{
		"UPDATE brands SET name = 'z' WHERE id = 1": func() error { return brands.Invalidate(t.Context(), 1) },
		"DELETE FROM reviews WHERE id = 1":          func() error { return count.Invalidate(t.Context(), 0) },
		"DELETE FROM reviews WHERE id = 2":          func() error { return count.InvalidateAll(t.Context()) },
	} {
		cachetest.Check(t, errors.Join(Exec(s.Truth, write), invalidate()))
		page.Reloads()
	}
}
