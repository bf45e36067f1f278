package cachetest

import (
	"context"
	"errors"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

// Args is what a write form works on.
type Args struct {
	ID, Other int64  // rows that may exist
	NewID     int64  // an id that may be free
	SKU       string // one that may be taken
	NewSKU    string // one that may be free
	Category  string
	N         int64
}

// Form is one way to write through GORM.
type Form struct {
	Name string
	// Wide is true if the form may invalidate rows that it did not touch.
	Wide  bool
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

// Forms lists the write forms.
var Forms = []Form{
	{"create", false, func(db *gorm.DB, a Args) error { return db.Create(new(a.fresh())).Error }},
	{"create with id", false, func(db *gorm.DB, a Args) error {
		return db.Create(&Item{ID: a.NewID, SKU: a.NewSKU, Category: a.Category}).Error
	}},
	{"create in batches", false, func(db *gorm.DB, a Args) error {
		return db.CreateInBatches([]Item{a.fresh(), {SKU: a.NewSKU + "x"}, {SKU: a.NewSKU + "xx"}}, 2).Error
	}},
	{"create from map", false, func(db *gorm.DB, a Args) error {
		return items(db).Create(map[string]any{"SKU": a.NewSKU, "Category": a.Category}).Error
	}},
	{"create by table", false, func(db *gorm.DB, a Args) error {
		return db.Table("items").Create([]map[string]any{{"sku": a.NewSKU}, {"sku": a.NewSKU + "x"}}).Error
	}},
	{"first or create", false, func(db *gorm.DB, a Args) error {
		return db.Where(Item{SKU: a.NewSKU}).Assign(Item{Stock: a.N}).FirstOrCreate(&Item{}).Error
	}},
	{"upsert on sku", false, func(db *gorm.DB, a Args) error {
		return db.Clauses(onSKU("stock", "category")).Create(a.pair()).Error
	}},
	{"upsert doing nothing", false, func(db *gorm.DB, a Args) error {
		return db.Clauses(clause.OnConflict{DoNothing: true}).Create(a.pair()).Error
	}},
	{"upsert that renames", true, func(db *gorm.DB, a Args) error {
		return db.Clauses(clause.OnConflict{UpdateAll: true}).Create(&Item{ID: a.ID, SKU: a.NewSKU, Category: a.Category}).Error
	}},
	{"save", false, func(db *gorm.DB, a Args) error {
		return db.Save(&Item{ID: a.ID, SKU: a.NewSKU, Category: a.Category, Stock: a.N}).Error
	}},
	{"save slice", true, func(db *gorm.DB, a Args) error {
		return db.Save([]Item{{ID: a.ID, SKU: a.NewSKU, Stock: a.N}, {ID: a.NewID, SKU: a.NewSKU + "x"}}).Error
	}},
	{"update by expression", false, func(db *gorm.DB, a Args) error { return a.bump(db, a.ID) }},
	{"update model", false, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Updates(Item{Stock: a.N, Category: a.Category}).Error
	}},
	{"update with an id from a URL", false, func(db *gorm.DB, a Args) error {
		return items(db).Where("id = ?", SKU(a.ID)[1:]).UpdateColumn("stock", a.N).Error
	}},
	{"update by condition", false, func(db *gorm.DB, a Args) error {
		return items(db).Where("stock < ?", 3).Updates(map[string]any{"stock": a.N, "category": a.Category}).Error
	}},
	{"update model or condition", false, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Where("stock > ?", 0).Or("sku = ?", SKU(a.Other)).Update("stock", a.N).Error
	}},
	{"update by subquery", true, func(db *gorm.DB, a Args) error {
		return items(db).Where("id IN (?)", db.Model(&Tag{}).Select("id")).Update("stock", a.N).Error
	}},
	{"update everything", true, func(db *gorm.DB, a Args) error {
		return items(db.Session(&gorm.Session{AllowGlobalUpdate: true})).Update("category", a.Category).Error
	}},
	{"update by table", false, func(db *gorm.DB, a Args) error {
		return db.Table("items").Where("sku = ?", a.SKU).Updates(map[string]any{"stock": a.N}).Error
	}},
	{"update through an alias", true, func(db *gorm.DB, a Args) error {
		return db.Table("items AS i").Where("i.id = ?", a.ID).Update("sku", a.NewSKU).Error
	}},
	{"update returning", false, func(db *gorm.DB, a Args) error {
		if db.Name() != "mysql" { // it has no UPDATE ... RETURNING
			db = db.Clauses(clause.Returning{})
		}
		return db.Model(&Item{ID: a.ID}).Update("stock", a.N).Error
	}},
	{"rename", false, func(db *gorm.DB, a Args) error { return db.Model(&Item{ID: a.ID}).Update("sku", a.NewSKU).Error }},
	{"rename by expression", false, func(db *gorm.DB, a Args) error {
		return items(db).Where("id = ?", a.ID).Update("sku", concat(db, "sku", "x")).Error
	}},
	{"change primary key", false, func(db *gorm.DB, a Args) error {
		return items(db).Where("id = ?", a.ID).Update("id", a.NewID).Error
	}},
	{"compute primary key", false, func(db *gorm.DB, a Args) error {
		return items(db).Where("sku = ?", a.SKU).Update("id", gorm.Expr("id + 1000")).Error
	}},
	{"soft delete by ids", false, func(db *gorm.DB, a Args) error { return db.Delete(&Item{}, []int64{a.ID, a.Other}).Error }},
	{"soft delete by condition", false, func(db *gorm.DB, _ Args) error { return db.Where("stock < ?", 3).Delete(&Item{}).Error }},
	{"undelete", false, func(db *gorm.DB, _ Args) error {
		return items(db.Unscoped()).Where("deleted_at IS NOT NULL").Update("deleted_at", nil).Error
	}},
	{"hard delete", false, func(db *gorm.DB, a Args) error { return db.Unscoped().Select("Tags").Delete(&Item{ID: a.ID}).Error }},
	{"create with children", false, func(db *gorm.DB, a Args) error {
		return db.Create(&Maker{Name: "m", Items: []Item{a.fresh(), {SKU: a.NewSKU + "x"}}}).Error
	}},
	{"append many-to-many", false, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Association("Tags").Append(&Tag{ID: 1 + a.N%2}, &Tag{Name: a.NewSKU})
	}},
	{"replace many-to-many", false, func(db *gorm.DB, a Args) error {
		return db.Model(&Item{ID: a.ID}).Association("Tags").Replace(&Tag{ID: 2})
	}},
	{"replace has-many", false, func(db *gorm.DB, a Args) error {
		return db.Model(&Maker{ID: 1}).Association("Items").Replace(&Item{ID: a.ID, SKU: SKU(a.ID)})
	}},
	{"rename tags", false, func(db *gorm.DB, a Args) error {
		return db.Model(&Tag{}).Where("id < 3").Update("name", a.NewSKU).Error
	}},
	{"generic create", false, func(db *gorm.DB, a Args) error { return gorm.G[Item](db).Create(context.Background(), new(a.fresh())) }},
	{"generic update", false, func(db *gorm.DB, a Args) error {
		_, err := gorm.G[Item](db).Where("id = ?", a.ID).Update(context.Background(), "stock", a.N)
		return err
	}},
	{"generic delete", false, func(db *gorm.DB, a Args) error {
		_, err := gorm.G[Item](db).Where("sku = ?", a.SKU).Delete(context.Background())
		return err
	}},
	{"exec update", false, func(db *gorm.DB, a Args) error {
		return db.Exec("/* restock */ update items set stock = ? where id in ?", a.N, []int64{a.ID, a.Other}).Error
	}},
	{"exec insert", false, func(db *gorm.DB, a Args) error {
		return db.Exec("INSERT INTO items (sku, category) VALUES (@sku, 'raw')", map[string]any{"sku": a.NewSKU}).Error
	}},
	{"exec insert select", true, func(db *gorm.DB, a Args) error {
		return db.Exec("INSERT INTO items (sku, category) SELECT ?, category FROM items WHERE id = ?", a.NewSKU, a.ID).Error
	}},
	{"raw delete returning", true, func(db *gorm.DB, a Args) error {
		return db.Raw("DELETE FROM items WHERE id = ? RETURNING id", a.ID).Scan(new([]int64)).Error
	}},
	{"raw insert returning a row", true, func(db *gorm.DB, a Args) error {
		return db.Raw("INSERT INTO items (sku) VALUES (?) RETURNING id", a.NewSKU).Row().Scan(new(int64))
	}},
	{"raw update through First", false, func(db *gorm.DB, a Args) error {
		if err := db.Raw("UPDATE items SET stock = ? WHERE id = ?", a.N, a.ID).First(&Item{}).Error; !errors.Is(err, gorm.ErrRecordNotFound) {
			return err
		}
		return nil
	}},
	{"nested transactions", false, func(db *gorm.DB, a Args) error {
		return db.Transaction(func(tx *gorm.DB) error {
			undone := tx.Transaction(func(tx *gorm.DB) error { return errors.Join(a.bump(tx, a.Other), errUndo) })
			if !errors.Is(undone, errUndo) {
				return undone
			}
			return tx.Transaction(func(tx *gorm.DB) error { return a.bump(tx, a.ID) })
		})
	}},
}
