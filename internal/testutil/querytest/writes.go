package querytest

import (
	"errors"
	"maps"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/testutil"
)

// write makes a random change, alone or among others in a transaction. It may well break a constraint.
func (g generator) write(db *gorm.DB) error {
	if g.IntN(6) > 0 {
		return g.statement(db)
	}
	return db.Transaction(func(tx *gorm.DB) error {
		for range 2 + g.IntN(2) {
			_ = tx.Transaction(g.statement) // a failure undoes only itself
		}
		return oneOf(g, nil, nil, nil, nil, errors.New("undo"))
	})
}

func (g generator) statement(db *gorm.DB) error {
	forms := []func(*gorm.DB, table) error{
		g.insert, g.insert, g.insert,
		g.update, g.update, g.update, g.update,
		g.upsert, g.delete, g.throughModel, g.save,
	}
	return oneOf(g, forms...)(db, g.table())
}

// row returns random values for a new row of t, and leaves some columns to their defaults.
func (g generator) row(t table) map[string]any {
	row := map[string]any{}
	for i, column := range t.columns {
		if i == 0 && t.name != "products" || g.IntN(4) > 0 && (column != "parent_id" || g.IntN(4) == 0) {
			row[column] = g.value(t, column)
		}
	}
	return row
}

func (g generator) insert(db *gorm.DB, t table) error {
	row := g.row(t)
	if g.IntN(8) == 0 {
		return db.Table(t.name).Create([]map[string]any{row, maps.Clone(row)}).Error
	}
	// Most inserts reuse a deleted id, so that the tables stay small and the ids that queries name exist.
	var taken []int64
	if err := db.Table(t.name).Pluck("id", &taken).Error; err != nil {
		return err
	}
	for range 10 {
		row["id"] = g.id(t.name)
		if !slices.Contains(taken, row["id"].(int64)) {
			return db.Table(t.name).Create(row).Error
		}
	}
	return g.update(db, t)
}

// rows returns a condition that chooses the rows to change, mostly one row by its key.
func (g generator) rows(t table) fragment {
	switch g.IntN(12) {
	case 0, 1, 2:
		return g.condition(t, t.name, 1)
	case 3:
		return format("id IN (%s, %s)", g.argument(t, "id"), g.argument(t, "id"))
	case 4:
		return format("id IN (SELECT * FROM (SELECT a.id FROM %s a WHERE %s ORDER BY a.id LIMIT 1) chosen)",
			t.name, g.condition(t, "a", 0))
	}
	return format("id = %s", g.argument(t, "id"))
}

func (g generator) update(db *gorm.DB, t table) error {
	set := map[string]any{}
	for range oneOf(g, 1, 1, 1, 2) {
		column := oneOf(g, t.columns...)
		if g.IntN(15) == 0 {
			column = "id"
		}
		set[column] = g.value(t, column)
		if _, isNumber := set[column].(int64); isNumber && g.IntN(4) == 0 {
			set[column] = gorm.Expr(column + " % 4 + 1")
		} else if t.links[column] != "" && g.IntN(6) == 0 {
			set[column] = nil
		}
	}
	where := g.rows(t)
	if g.IntN(25) == 0 {
		db = db.Table(t.name + " AS " + t.name + "_")
		where = format("id = %s", g.argument(t, "id"))
	} else {
		db = db.Table(t.name)
	}
	return db.Where(where.sql, where.args...).Updates(set).Error
}

func (g generator) upsert(db *gorm.DB, t table) error {
	row := g.row(t)
	row["id"] = g.id(t.name)
	onConflict := clause.OnConflict{
		Columns:   []clause.Column{{Name: "id"}},
		DoUpdates: clause.AssignmentColumns([]string{oneOf(g, t.columns...)}),
	}
	return db.Table(t.name).Clauses(onConflict).Create(row).Error
}

func (g generator) delete(db *gorm.DB, t table) error {
	where := format("(%s) AND %s", g.rows(t), oneOf(g, "id % 3 = 0", "id % 3 = 1", "id % 3 = 2"))
	if g.IntN(2) == 0 {
		where = format("id = %s", g.argument(t, "id"))
	}
	return db.Exec("DELETE FROM "+t.name+" WHERE "+where.sql, where.args...).Error
}

// save changes one field of a row, and assigns the others the values that they have.
func (g generator) save(db *gorm.DB, _ table) error {
	var review Review
	if err := db.Take(&review, g.id("reviews")).Error; err != nil {
		return err
	}
	switch g.IntN(3) {
	case 0:
		review.ProductID = g.id("products")
	case 1:
		review.AuthorID = oneOf(g, nil, testutil.Ptr(g.id("authors")))
	default:
		review.Rating = g.Int64N(5)
	}
	return db.Save(&review).Error
}

func (g generator) throughModel(db *gorm.DB, _ table) error {
	product, tag := &Product{ID: g.id("products")}, &Tag{ID: g.id("tags")}
	switch g.IntN(8) {
	case 0:
		return db.Delete(oneOf[any](g, product, &Review{ID: g.id("reviews")})).Error
	case 1:
		model := oneOf[any](g, &Product{}, &Review{})
		return db.Unscoped().Model(model).Where("deleted_at IS NOT NULL").Update("deleted_at", nil).Error
	case 2:
		product.Category, product.BrandID = oneOf(g, "lamps", "desks"), testutil.Ptr(g.id("brands"))
		return db.Save(product).Error
	case 3:
		return db.Create(&Review{ProductID: product.ID, Author: &Author{ID: g.id("authors")}}).Error
	case 4:
		return db.Model(product).Association("Tags").Replace(tag)
	case 5:
		return db.Model(product).Association("Tags").Delete(tag)
	}
	return db.Model(product).Association("Tags").Append(tag)
}
