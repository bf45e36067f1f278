package cacheaside

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

func (c *Cache) parse(model any) (*schema.Schema, error) {
	stmt := &gorm.Statement{DB: c.db}
	if err := stmt.Parse(model); err != nil {
		return nil, fmt.Errorf("%T is not a GORM model: %w", model, err)
	}
	return stmt.Schema, nil
}

// dependencies resolves Policy.DependsOn to its models and all its tables.
// Own is the value's model, if it has one.
func (c *Cache) dependencies(own *schema.Schema, dependsOn []any) (models []*schema.Schema, tables []string, err error) {
	if own != nil {
		models = append(models, own)
	}
	for _, dependency := range dependsOn {
		name, isName := dependency.(string)
		if dependency == nil || isName && name == "" {
			return nil, nil, errors.New("policy: DependsOn has an empty entry")
		}
		if !isName {
			model, err := c.parse(dependency)
			if err != nil {
				return nil, nil, fmt.Errorf("policy: DependsOn: %w", err)
			}
			models, name = append(models, model), model.Table
		}
		tables = append(tables, sqlscan.TableName(name))
	}
	for _, model := range models {
		for _, relation := range model.Relationships.Many2Many {
			if slices.ContainsFunc(models, func(m *schema.Schema) bool { return m.Table == relation.FieldSchema.Table }) {
				tables = append(tables, sqlscan.TableName(relation.JoinTable.Table))
			}
		}
	}
	return models, tables, nil
}

// modelOf returns the model that a value is made of. A struct without a primary
// key is taken to be only the shape of a result.
func modelOf[V any](c *Cache) *schema.Schema {
	t := reflect.TypeFor[V]()
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct || t.Name() == "" {
		return nil
	}
	if model, err := c.parse(reflect.New(t).Interface()); err == nil && len(model.PrimaryFields) > 0 {
		return model
	}
	return nil
}

func sortedSet(names ...string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }
