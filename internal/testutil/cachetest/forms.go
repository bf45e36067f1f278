package cachetest

import (
	"context"
	"errors"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/testutil"
)

// Args holds the rows and values that a Form writes.
type Args struct {
	ID, Other int64  // rows that may exist
	NewID     int64  // an id that may be free
	SKU       string // a SKU that may be taken
	NewSKU    string // a SKU that may be free
	Category  string
	N         int64
}

// Width says on which databases a form may invalidate rows that it did not touch.
type Width int

// The widths.
const (
	Exact                Width = iota // on none
	WideWithoutReturning              // on MySQL, but not on MariaDB
	WideOnMySQL                       // on MySQL and MariaDB, where only an added lock would tell the rows
	Wide                              // on all
)

// IsMySQL reports whether db is MySQL itself, and not MariaDB, which has the same driver.
func IsMySQL(db *gorm.DB) bool {
	if db.Name() != "mysql" {
		return false
	}
	var version string
	err := db.Raw("SELECT version()").Scan(&version).Error
	return err == nil && !strings.Contains(version, "MariaDB")
}

func (w Width) exactOn(db *gorm.DB) bool {
	return w == Exact || w == WideOnMySQL && db.Name() != "mysql" || w == WideWithoutReturning && !IsMySQL(db)
}

// FormsOn returns the forms that db supports: all of them, except that MySQL has no RETURNING.
func FormsOn(db *gorm.DB) []Form {
	lacksReturning := IsMySQL(db)
	return slices.DeleteFunc(slices.Clone(forms), func(f Form) bool {
		return lacksReturning && strings.Contains(f.Name, "returning")
	})
}

// Form is one way to write through GORM.
type Form struct {
	Name  string
	Wide  Width
	Write func(db *gorm.DB, a Args) error
}

// errUndo rolls a transaction back on purpose.
var errUndo = errors.New("undo")

func items(db *gorm.DB) *gorm.DB { return db.Model(&Item{}) }

func (a Args) fresh() Item { return Item{SKU: a.NewSKU, Category: a.Category, Stock: a.N} }

func (a Args) pair() []Item { return []Item{{SKU: a.SKU, Category: a.Category, Stock: a.N}, a.fresh()} }

func (a Args) bump(db *gorm.DB, id int64) error {
	return items(db).Where("id = ?", id).Update("stock", gorm.Expr("stock + ?", a.N+1)).Error
}

func concat(db *gorm.DB, column, suffix string) clause.Expr {
	if db.Name() == "mysql" {
		return gorm.Expr("CONCAT("+column+", ?)", suffix)
	}
	return gorm.Expr(column+" || ?", suffix)
}

func onSKU(columns ...string) clause.OnConflict {
	return clause.OnConflict{Columns: []clause.Column{{Name: "sku"}}, DoUpdates: clause.AssignmentColumns(columns)}
}

var forms = []Form{
	{"create", Exact, func(db *gorm.DB, a Args) error { return db.Create(testutil.Ptr(a.fresh())).Error }},
	{"create with id", Exact, func(db *gorm.DB, a Args) error {
		return db.Create(&Item{ID: a.NewID, SKU: a.NewSKU, Category: a.Category}).Error
	}},
	{"create in batches", Exact, func(db *gorm.DB, a Args) error {
		return db.CreateInBatches([]Item{a.fresh(), {SKU: a.NewSKU + "x"}, {SKU: a.NewSKU + "xx"}}, 2).Error
	}},
	{"create from map", Exact, func(db *gorm.DB, a Args) error {
		return items(db).Create(map[string]any{"SKU": a.NewSKU, "Category": a.Category}).Error
	}},
	{"create by table", Exact, func(db *gorm.DB, a Args) error {
		return db.Table("items").Create([]map[string]any{{"sku": a.NewSKU}, {"sku": a.NewSKU + "x"}}).Error
	}},
	{"first or create", Exact, func(db *gorm.DB, a Args) error {
		return db.Where(Item{SKU: a.NewSKU}).Assign(Item{Stock: a.N}).FirstOrCreate(&Item{}).Error
	}},
	{"upsert on sku", Exact, func(db *gorm.DB, a Args) error {
		return db.Clauses(onSKU("stock", "category")).Create(a.pair()).Error
	}},
	{"upsert doing nothing", Exact, func(db *gorm.DB, a Args) error {
		return db.Clauses(clause.OnConflict{DoNothing: true}).Create(a.pair()).Error
	}},
	{"upsert that renames", Wide, func(db *gorm.DB, a Args) error {
		renamed := &Item{ID: a.ID, SKU: a.NewSKU, Category: a.Category}
		return db.Clauses(clause.OnConflict{UpdateAll: true}).Create(renamed).Error
	}},
	{"save", Exact, func(db *gorm.DB, a Args) error {
		return db.Save(&Item{ID: a.ID, SKU: a.NewSKU, Category: a.Category, Stock: a.N}).Error
	}},
	{"save slice", Wide, func(db *gorm.DB, a Args) error {
		return db.Save([]Item{{ID: a.ID, SKU: a.NewSKU, Stock: a.N}, {ID: a.NewID, SKU: a.NewSKU + "x"}}).Error
	}},
	{"update by expression", Exact, func(db *gorm.DB, a Args) error { return a.bump(db, a.ID) }},
	{"update model", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Updates(Item{Stock: a.N, Category: a.Category}).Error
	}},
	{"update with an id from a URL", Exact, func(db *gorm.DB, a Args) error {
		return items(db).Where("id = ?", SKU(a.ID)[1:]).UpdateColumn("stock", a.N).Error
	}},
	{"update by condition", WideOnMySQL, func(db *gorm.DB, a Args) error {
		return items(db).Where("stock < ?", 3).Updates(map[string]any{"stock": a.N, "category": a.Category}).Error
	}},
	{"update model or condition", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Where("stock > ?", 0).Or("sku = ?", SKU(a.Other)).Update("stock", a.N).Error
	}},
	{"update by subquery", Wide, func(db *gorm.DB, a Args) error {
		return items(db).Where("id IN (?)", db.Model(&Tag{}).Select("id")).Update("stock", a.N).Error
	}},
	{"update everything", Wide, func(db *gorm.DB, a Args) error {
		return items(db.Session(&gorm.Session{AllowGlobalUpdate: true})).Update("category", a.Category).Error
	}},
	{"update by table", Exact, func(db *gorm.DB, a Args) error {
		return db.Table("items").Where("sku = ?", a.SKU).Updates(map[string]any{"stock": a.N}).Error
	}},
	{"update through an alias", Wide, func(db *gorm.DB, a Args) error {
		return db.Table("items AS i").Where("i.id = ?", a.ID).Update("sku", a.NewSKU).Error
	}},
	{"update returning", Exact, func(db *gorm.DB, a Args) error {
		if db.Name() != "mysql" { // it has no UPDATE ... RETURNING
			db = db.Clauses(clause.Returning{})
		}
		return db.Model(&Item{ID: a.ID}).Update("stock", a.N).Error
	}},
	{"rename", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Update("sku", a.NewSKU).Error
	}},
	{"rename by expression", Exact, func(db *gorm.DB, a Args) error {
		return items(db).Where("id = ?", a.ID).Update("sku", concat(db, "sku", "x")).Error
	}},
	{"change primary key", Exact, func(db *gorm.DB, a Args) error {
		return items(db).Where("id = ?", a.ID).Update("id", a.NewID).Error
	}},
	{"compute primary key", Exact, func(db *gorm.DB, a Args) error {
		return items(db).Where("sku = ?", a.SKU).Update("id", gorm.Expr("id + 1000")).Error
	}},
	{"soft delete by ids", Exact, func(db *gorm.DB, a Args) error {
		return db.Delete(&Item{}, []int64{a.ID, a.Other}).Error
	}},
	{"soft delete by condition", Exact, func(db *gorm.DB, _ Args) error {
		return db.Where("stock < ?", 3).Delete(&Item{}).Error
	}},
	{"undelete", WideOnMySQL, func(db *gorm.DB, _ Args) error {
		return items(db.Unscoped()).Where("deleted_at IS NOT NULL").Update("deleted_at", nil).Error
	}},
	{"hard delete", Exact, func(db *gorm.DB, a Args) error {
		return db.Unscoped().Select("Tags").Delete(&Item{ID: a.ID}).Error
	}},
	{"create with children", Exact, func(db *gorm.DB, a Args) error {
		return db.Create(&Maker{Name: "m", Items: []Item{a.fresh(), {SKU: a.NewSKU + "x"}}}).Error
	}},
	{"append many-to-many", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Association("Tags").Append(&Tag{ID: 1 + a.N%2}, &Tag{Name: a.NewSKU})
	}},
	{"replace many-to-many", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Association("Tags").Replace(&Tag{ID: 2})
	}},
	{"replace has-many", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Maker{ID: 1}).Association("Items").Replace(&Item{ID: a.ID, SKU: SKU(a.ID)})
	}},
	{"rename tags", Exact, func(db *gorm.DB, a Args) error {
		return db.Model(&Tag{}).Where("id < 3").Update("name", a.NewSKU).Error
	}},
	{"generic create", Exact, func(db *gorm.DB, a Args) error {
		return gorm.G[Item](db).Create(context.Background(), testutil.Ptr(a.fresh()))
	}},
	{"generic update", Exact, func(db *gorm.DB, a Args) error {
		_, err := gorm.G[Item](db).Where("id = ?", a.ID).Update(context.Background(), "stock", a.N)
		return err
	}},
	{"generic delete", Exact, func(db *gorm.DB, a Args) error {
		_, err := gorm.G[Item](db).Where("sku = ?", a.SKU).Delete(context.Background())
		return err
	}},
	{"exec update", Exact, func(db *gorm.DB, a Args) error {
		return db.Exec("/* restock */ update items set stock = ? where id in ?", a.N, []int64{a.ID, a.Other}).Error
	}},
	{"exec insert", Exact, func(db *gorm.DB, a Args) error {
		return db.Exec("INSERT INTO items (sku, category) VALUES (@sku, 'raw')", map[string]any{"sku": a.NewSKU}).Error
	}},
	{"exec insert select", Wide, func(db *gorm.DB, a Args) error {
		const insert = "INSERT INTO items (sku, category) SELECT ?, category FROM items WHERE id = ?"
		return db.Exec(insert, a.NewSKU, a.ID).Error
	}},
	{"raw delete returning", Wide, func(db *gorm.DB, a Args) error {
		return db.Raw("DELETE FROM items WHERE id = ? RETURNING id", a.ID).Scan(new([]int64)).Error
	}},
	{"raw insert returning a row", Wide, func(db *gorm.DB, a Args) error {
		return db.Raw("INSERT INTO items (sku) VALUES (?) RETURNING id", a.NewSKU).Row().Scan(new(int64))
	}},
	{"exec insert returning", Exact, func(db *gorm.DB, a Args) error {
		return db.Exec("INSERT INTO items (sku, category) VALUES (?, 'raw') RETURNING id", a.NewSKU).Error
	}},
	{"exec update returning", Exact, func(db *gorm.DB, a Args) error {
		if db.Name() == "mysql" { // it has no UPDATE ... RETURNING
			return a.bump(db, a.ID)
		}
		return db.Exec("UPDATE items SET stock = ? WHERE id = ? RETURNING id", a.N, a.ID).Error
	}},
	{"exec delete returning", Wide, func(db *gorm.DB, a Args) error {
		return db.Exec("DELETE FROM items WHERE id = ? RETURNING id", a.ID).Error
	}},
	{"update by another column", Exact, func(db *gorm.DB, a Args) error {
		return items(db).Where("category = ?", "c1").Update("stock", a.N).Error
	}},
	{"rename by condition", WideOnMySQL, func(db *gorm.DB, a Args) error {
		return items(db).Where("stock = ?", a.ID).Update("sku", concat(db, "sku", "x")).Error
	}},
	{"hard delete by condition", WideWithoutReturning, func(db *gorm.DB, _ Args) error {
		return db.Unscoped().Where("stock < ?", 3).Delete(&Item{}).Error
	}},
	{"raw update through First", Exact, func(db *gorm.DB, a Args) error {
		err := db.Raw("UPDATE items SET stock = ? WHERE id = ?", a.N, a.ID).First(&Item{}).Error
		if !errors.Is(err, gorm.ErrRecordNotFound) {
			return err
		}
		return nil
	}},
	{"nested transactions", Exact, func(db *gorm.DB, a Args) error {
		return db.Transaction(func(tx *gorm.DB) error {
			undone := tx.Transaction(func(tx *gorm.DB) error { return errors.Join(a.bump(tx, a.Other), errUndo) })
			if !errors.Is(undone, errUndo) {
				return undone
			}
			return tx.Transaction(func(tx *gorm.DB) error { return a.bump(tx, a.ID) })
		})
	}},
}
