package lookup

import (
	"context"
	"database/sql/driver"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// keptAsWritten matches the SQL types, as a field's type tag gives them, whose values the database does not rewrite.
// It also matches the empty type of a field without that tag.
var keptAsWritten = regexp.MustCompile(`(?i)^$|^(tiny|small|medium|big)?(u?int(eger|\d+)?|serial\d*)\b` +
	`|char|text|string|uuid|uniqueidentifier|binary|blob|bytea`)

// Column is a model's column that holds a lookup's keys.
type Column struct {
	model *schema.Schema
	field *schema.Field
}

// NewColumn returns the named column of a model, or an error if the column cannot hold keys of type K.
func NewColumn[K comparable](model *schema.Schema, name string) (*Column, error) {
	field := model.LookUpField(name)
	if field == nil || field.DBName == "" {
		return nil, fmt.Errorf("model %s has no column %q", model.Name, name)
	}
	key := reflect.TypeFor[K]()
	zero := reflect.Zero(key)
	valuer := key.Implements(reflect.TypeFor[driver.Valuer]())
	switch {
	case !holdsKeys(field):
		return nil, fmt.Errorf("%s.%s has type %v: keys must be integers, strings or UUIDs, so use Query",
			model.Name, field.Name, field.FieldType)
	case !keptAsWritten.MatchString(field.TagSettings["TYPE"]):
		return nil, fmt.Errorf("%s.%s has the SQL type %s, whose values the database may rewrite: "+
			"use Query without a filter", model.Name, field.Name, field.TagSettings["TYPE"])
	case !field.Creatable && !field.PrimaryKey:
		return nil, fmt.Errorf("%s.%s is computed by the database, so writes do not show its values: use Query",
			model.Name, field.Name)
	case valuer && key == field.IndirectFieldType,
		!valuer && isInteger(field) && (zero.CanInt() || zero.CanUint()),
		!valuer && !isInteger(field) && key.Kind() == reflect.String && field.GORMDataType == schema.String:
		return &Column{model, field}, nil
	}
	return nil, fmt.Errorf("the key type %v does not fit %s.%s, which is a %v",
		key, model.Name, field.Name, field.FieldType)
}

func isInteger(field *schema.Field) bool {
	return field.GORMDataType == schema.Int || field.GORMDataType == schema.Uint
}

// holdsKeys reports whether a field's Go type can be a key: an integer, a string, or a type that is sent as one,
// such as a UUID.
func holdsKeys(field *schema.Field) bool {
	t := field.IndirectFieldType
	_, kind := colkey.Exact(reflect.Zero(t).Interface())
	return field.Serializer == nil && kind != colkey.Other && t.Comparable() &&
		field.GORMDataType != schema.Time && field.GORMDataType != schema.Float && field.GORMDataType != schema.Bool
}

// FieldsNamed returns the fields of the column's model that have the given column names. List is the name of the
// policy's option that holds those names, for the error.
func (c *Column) FieldsNamed(list string, names []string) (fields []*schema.Field, err error) {
	for _, name := range names {
		i := slices.IndexFunc(c.model.DBNames, func(column string) bool {
			return readset.Columns{name}.Has(c.Table(), strings.ToLower(column))
		})
		if i < 0 {
			return nil, fmt.Errorf("policy: %s: model %s has no column %q", list, c.model.Name, name)
		}
		fields = append(fields, c.model.FieldsByDBName[c.model.DBNames[i]])
	}
	return fields, nil
}

// Field returns the model's field for the column.
func (c *Column) Field() *schema.Field { return c.field }

// Table returns the name of the model's table, in the form in which sqlscan reports it.
func (c *Column) Table() string { return sqlscan.TableName(c.model.Table) }

func (c *Column) key() readpath.Column {
	return readpath.Column{Table: c.Table(), Name: strings.ToLower(c.field.DBName)}
}

func (c *Column) clause() clause.Column {
	return clause.Column{Table: clause.CurrentTable, Name: c.field.DBName}
}

func (c *Column) integer() bool { return isInteger(c.field) }

func inClause[K comparable](col clause.Column, keys []K) clause.IN {
	in := clause.IN{Column: col, Values: make([]any, len(keys))}
	for i, key := range keys {
		in.Values[i] = key
	}
	return in
}

// textIn returns the column's value in a row, which is a pointer to the model.
func (c *Column) textIn(row any) string {
	value, _ := c.field.ValueOf(context.Background(), reflect.ValueOf(row).Elem())
	return colkey.TextOf(value)
}

// tellsKeys reports whether a loaded row holds the column's value in the form in which a writer would publish it.
func (c *Column) tellsKeys() bool {
	f := c.field
	isComputed := !f.Creatable && !f.PrimaryKey
	return f.Readable && holdsKeys(f) && keptAsWritten.MatchString(f.TagSettings["TYPE"]) && !isComputed
}

// isPrimary reports whether the column is the whole primary key.
func (c *Column) isPrimary() bool { return c.field.PrimaryKey && len(c.model.PrimaryFields) == 1 }

// in returns what a table's schema, which may be nil, says of the column.
func (c *Column) in(table *dbschema.Table) (stored dbschema.Column, exists bool) {
	if table != nil {
		stored, exists = table.Columns[strings.ToLower(c.field.DBName)]
	}
	return stored, exists
}

// need returns the need that has writers do, for this column, what a role asks.
func (c *Column) need(role depend.Role) depend.Need {
	return depend.Need{
		Role: role, Table: c.Table(), Column: c.field.DBName, Integer: c.integer(), Primary: c.isPrimary(),
	}
}

// orUnknown returns three sets of rows, in this order: the rows that have a value in the column, the rows whose old
// value a writer did not know, and the rows whose new value it did not know.
func (c *Column) orUnknown(text string) []depend.Rows {
	return depend.AmongOrUnknown(c.Table(), c.field.DBName, []string{text})
}

// appearing returns the dependency on there being no row with a value. A write that may give a row the value breaks
// it.
func (c *Column) appearing(text string, aspects []depend.Aspect) depend.Dependency {
	table := c.Table()
	column := c.field.DBName
	return depend.On(table, aspects, depend.Where(table, column, text), depend.NewUnknown(table, column))
}

// IsUnique reports whether a model's tags declare a field unique. With perTenant it is enough that the field is a
// part of the primary key or of a unique index.
func IsUnique(field *schema.Field, perTenant bool) bool {
	if field.Unique || field.PrimaryKey && (perTenant || len(field.Schema.PrimaryFields) == 1) {
		return true
	}
	return slices.ContainsFunc(field.Schema.ParseIndexes(), func(index *schema.Index) bool {
		return index.Class == "UNIQUE" && (perTenant || len(index.Fields) == 1) &&
			slices.ContainsFunc(index.Fields, func(o schema.IndexOption) bool { return o.DBName == field.DBName })
	})
}
