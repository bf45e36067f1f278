package cacheaside

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

func parseModel(db *gorm.DB, model any) (*schema.Schema, error) {
	stmt := &gorm.Statement{DB: db}
	if err := stmt.Parse(model); err != nil {
		return nil, fmt.Errorf("%T is not a GORM model: %w", model, err)
	}
	return stmt.Schema, nil
}

// dependencies resolves Policy.DependsOn. own is the model of the lookup's value, or nil. It returns own and
// the listed models, and the listed tables with the many-to-many tables between those models.
func (c *Cache) dependencies(
	own *schema.Schema, dependsOn []any,
) (models []*schema.Schema, tables []string, err error) {
	if own != nil {
		models = append(models, own)
	}
	for _, dependency := range dependsOn {
		name, isName := dependency.(string)
		if dependency == nil || isName && name == "" {
			return nil, nil, errors.New("policy: DependsOn has an empty entry")
		}
		if !isName {
			model, err := parseModel(c.db, dependency)
			if err != nil {
				return nil, nil, fmt.Errorf("policy: DependsOn: %w", err)
			}
			models = append(models, model)
			name = model.Table
		}
		tables = append(tables, sqlscan.TableName(name))
	}
	for _, model := range models {
		for _, relation := range model.Relationships.Many2Many {
			isOtherSide := func(m *schema.Schema) bool { return m.Table == relation.FieldSchema.Table }
			if slices.ContainsFunc(models, isOtherSide) {
				tables = append(tables, sqlscan.TableName(relation.JoinTable.Table))
			}
		}
	}
	return models, tables, nil
}

// modelOf returns the GORM model that V is, points to or is a slice of. It returns nil for any other type,
// such as a struct that only receives the columns of a result.
func modelOf[V any](c *Cache) *schema.Schema {
	t := elemType(reflect.TypeFor[V]())
	if t.Kind() != reflect.Struct || t.Name() == "" || !c.looksLikeModel(t) {
		return nil
	}
	if model, err := parseModel(c.db, reflect.New(t).Interface()); err == nil && len(model.PrimaryFields) > 0 {
		return model
	}
	return nil
}

// elemType strips all pointers and slices from a type.
func elemType(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	return t
}

// looksLikeModel reports whether a struct has a primary key, and a foreign key for each field that GORM would
// take for an association. modelOf asks this before it has GORM parse a struct, because GORM logs an error on
// its global logger for a struct that is no model.
func (c *Cache) looksLikeModel(t reflect.Type) bool {
	fields := c.fieldsOf(t)
	hasKey := slices.ContainsFunc(fields, func(f *schema.Field) bool {
		return f.PrimaryKey || f.DBName == "id" || strings.EqualFold(f.Name, "id")
	})
	return hasKey && !slices.ContainsFunc(fields, func(f *schema.Field) bool {
		isAssociation := f.DataType == "" && f.GORMDataType == "" && (f.Creatable || f.Updatable || f.Readable)
		return isAssociation && !c.hasForeignKey(t, fields, f)
	})
}

// hasForeignKey reports whether a tag or a field's name links an association to its owner.
func (c *Cache) hasForeignKey(owner reflect.Type, ownerFields []*schema.Field, association *schema.Field) bool {
	target := elemType(association.FieldType)
	if target.Kind() != reflect.Struct {
		return false
	}
	linkTags := []string{"FOREIGNKEY", "REFERENCES", "MANY2MANY", "POLYMORPHIC", "POLYMORPHICTYPE", "BELONGSTO"}
	for _, tag := range linkTags {
		if association.TagSettings[tag] != "" {
			return true
		}
	}
	plain := func(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }
	startsWith := func(text, prefix string) bool { return strings.HasPrefix(plain(text), plain(prefix)) }
	// GORM expects a foreign key's name to start with the name of the association, of its owner, or of the
	// embedded struct that holds the association.
	names := append([]string{owner.Name(), association.Name}, embeddedTypeNames(owner)...)
	return slices.ContainsFunc(slices.Concat(ownerFields, c.fieldsOf(target)), func(f *schema.Field) bool {
		return f.DataType != "" && slices.ContainsFunc(names, func(name string) bool {
			return name != "" && (startsWith(f.Name, name) || startsWith(f.DBName, name))
		})
	})
}

func embeddedTypeNames(t reflect.Type) (names []string) {
	for i := range t.NumField() {
		f := t.Field(i)
		inner := elemType(f.Type)
		embedded := f.Anonymous || strings.Contains(strings.ToLower(f.Tag.Get("gorm")), "embedded")
		if embedded && inner.Kind() == reflect.Struct {
			names = append(names, inner.Name())
			names = append(names, embeddedTypeNames(inner)...)
		}
	}
	return names
}

// fieldsOf returns a struct's exported fields as GORM sees them. It has GORM parse one field at a time, so
// that GORM does not try to resolve associations.
func (c *Cache) fieldsOf(t reflect.Type) (fields []*schema.Field) {
	holder, _ := schema.Parse(&struct{}{}, &sync.Map{}, c.db.NamingStrategy) // an empty struct always parses
	for i := range t.NumField() {
		f := t.Field(i)
		if !f.IsExported() {
			continue
		}
		if field := holder.ParseField(f); field.EmbeddedSchema != nil {
			fields = append(fields, field.EmbeddedSchema.Fields...)
		} else {
			fields = append(fields, field)
		}
	}
	return fields
}

func sortedSet(names ...string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }
