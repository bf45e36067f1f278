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
			model, err := parseModel(c.db, dependency)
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

// modelOf returns the model that a value is made of, or nil if the value is only
// the shape of a result.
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

func elemType(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	return t
}

// looksLikeModel reports whether a struct has a primary key, and a foreign key
// for each field that GORM would take for an association. GORM logs an error on
// its global logger when it parses any other struct, so it is not given those.
func (c *Cache) looksLikeModel(t reflect.Type) bool {
	fields := c.fieldsOf(t)
	hasKey := slices.ContainsFunc(fields, func(f *schema.Field) bool { return f.PrimaryKey || f.DBName == "id" || strings.EqualFold(f.Name, "id") })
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
	for _, tag := range []string{"FOREIGNKEY", "REFERENCES", "MANY2MANY", "POLYMORPHIC", "POLYMORPHICTYPE", "BELONGSTO"} {
		if association.TagSettings[tag] != "" {
			return true
		}
	}
	plain := func(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }
	// GORM looks for the name of the association, of its owner, or of the embedded struct that holds it.
	names := append([]string{owner.Name(), association.Name}, embeddedTypeNames(owner)...)
	return slices.ContainsFunc(slices.Concat(ownerFields, c.fieldsOf(target)), func(f *schema.Field) bool {
		return f.DataType != "" && slices.ContainsFunc(names, func(name string) bool {
			return name != "" && (strings.HasPrefix(plain(f.Name), plain(name)) || strings.HasPrefix(plain(f.DBName), plain(name)))
		})
	})
}

func embeddedTypeNames(t reflect.Type) (names []string) {
	for i := range t.NumField() {
		f := t.Field(i)
		inner := elemType(f.Type)
		if embedded := f.Anonymous || strings.Contains(strings.ToLower(f.Tag.Get("gorm")), "embedded"); embedded && inner.Kind() == reflect.Struct {
			names = append(append(names, inner.Name()), embeddedTypeNames(inner)...)
		}
	}
	return names
}

// fieldsOf has GORM read a struct one field at a time, which resolves no association.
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
