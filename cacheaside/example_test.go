package cacheaside_test

import (
	"context"
	"fmt"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

type Product struct {
	ID       int64
	SKU      string `gorm:"uniqueIndex"`
	Category string
	Tags     []Tag `gorm:"many2many:product_tags"`
}

type Tag struct {
	ID   int64
	Name string
}

// A lookup by a unique column, and a query with a preload. Here must panics on an error.
func Example() {
	ctx, db := context.Background(), must(gorm.Open(sqlite.Open("file:/example?vfs=memdb")))
	defer must(db.DB()).Close()
	must(0, db.AutoMigrate(&Product{}))
	cache := must(cacheaside.Open(db, nil, cacheaside.Options{}))
	defer cache.Close()

	bySKU := must(cacheaside.ByColumn[Product, string](cache, "sku", cacheaside.Policy{}))
	shelf := must(cacheaside.Query(cache, "shelf", func(tx *gorm.DB, category string) ([]Product, error) {
		var list []Product
		err := tx.Preload("Tags").Where("category = ?", category).Find(&list).Error
		return list, err
	}, cacheaside.Policy{}))

	db.Create(&Product{SKU: "rake", Category: "garden", Tags: []Tag{{Name: "new"}}})
	fmt.Println(bySKU.Get(ctx, "rake"))
	fmt.Println(shelf.Get(ctx, "garden"))
	db.Model(&Tag{ID: 1}).Update("name", "sale")
	fmt.Println(shelf.Get(ctx, "garden"))
	// Output:
	// {1 rake garden []} <nil>
	// [{1 rake garden [{1 new}]}] <nil>
	// [{1 rake garden [{1 sale}]}] <nil>
}

// One line caches a query. Here must panics on an error.
func ExampleScope() {
	db := must(gorm.Open(sqlite.Open("file:/scope?vfs=memdb")))
	defer must(db.DB()).Close()
	must(0, db.AutoMigrate(&Product{}))
	cache := must(cacheaside.Open(db, nil, cacheaside.Options{}))
	defer cache.Close()
	cached := cache.Scope(cacheaside.Policy{})

	show := func() {
		var n int64
		db.Scopes(cached).Model(&Product{}).Where("category = ?", "garden").Count(&n)
		fmt.Println("count:", n, "loads:", cache.Stats().Lookups["(scope)"].Loads)
	}
	show()
	db.Create(&Product{SKU: "mug", Category: "kitchen"})
	show()
	db.Create(&Product{SKU: "rake", Category: "garden"})
	show()
	// Output:
	// count: 0 loads: 1
	// count: 0 loads: 1
	// count: 1 loads: 2
}
