package cacheaside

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

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

var keptAsWritten = regexp.MustCompile(`(?i)^$|^(tiny|small|medium|big)?(u?int(eger|\d+)?|serial\d*)\b|char|text|string|uuid|uniqueidentifier|binary|blob|bytea`)

// column is a model's column that holds a lookup's keys.
type column struct {
	model *schema.Schema
	field *schema.Field
}

func newColumn[K comparable](model *schema.Schema, name string) (*column, error) {
	field := model.LookUpField(name)
	if field == nil || field.DBName == "" {
		return nil, fmt.Errorf("model %s has no column %q", model.Name, name)
	}
	key := reflect.TypeFor[K]()
	zero, valuer := reflect.Zero(key), key.Implements(reflect.TypeFor[driver.Valuer]())
	switch {
	case !holdsKeys(field):
		return nil, fmt.Errorf("%s.%s has type %v: keys must be integers, strings or UUIDs, so use Query", model.Name, field.Name, field.FieldType)
	case !keptAsWritten.MatchString(field.TagSettings["TYPE"]):
		return nil, fmt.Errorf("%s.%s has the SQL type %s, whose values the database may rewrite: use Query without a filter", model.Name, field.Name, field.TagSettings["TYPE"])
	case !field.Creatable && !field.PrimaryKey:
		return nil, fmt.Errorf("%s.%s is computed by the database, so writes do not show its values: use Query", model.Name, field.Name)
	case valuer && key == field.IndirectFieldType,
		!valuer && isInteger(field) && (zero.CanInt() || zero.CanUint()),
		!valuer && !isInteger(field) && key.Kind() == reflect.String && field.GORMDataType == schema.String:
		return &column{model, field}, nil
	}
	return nil, fmt.Errorf("the key type %v does not fit %s.%s, which is a %v", key, model.Name, field.Name, field.FieldType)
}

func isInteger(field *schema.Field) bool {
	return field.GORMDataType == schema.Int || field.GORMDataType == schema.Uint
}

func holdsKeys(field *schema.Field) bool {
	t := field.IndirectFieldType
	_, kind := colkey.Exact(reflect.Zero(t).Interface())
	return field.Serializer == nil && kind != colkey.Other && t.Comparable() &&
		field.GORMDataType != schema.Time && field.GORMDataType != schema.Float && field.GORMDataType != schema.Bool
}

// fieldsNamed returns the fields of the column's model that a policy's list names.
func (c *column) fieldsNamed(list string, names []string) (fields []*schema.Field, err error) {
	for _, name := range names {
		i := slices.IndexFunc(c.model.DBNames, func(column string) bool { return readset.Columns{name}.Has(c.table(), strings.ToLower(column)) })
		if i < 0 {
			return nil, fmt.Errorf("policy: %s: model %s has no column %q", list, c.model.Name, name)
		}
		fields = append(fields, c.model.FieldsByDBName[c.model.DBNames[i]])
	}
	return fields, nil
}

func (c *column) table() string { return sqlscan.TableName(c.model.Table) }

func (c *column) key() gormwatch.Column {
	return gormwatch.Column{Table: c.table(), Name: strings.ToLower(c.field.DBName)}
}

func (c *column) scope() string { return cluster.Scope(c.table(), c.field.DBName) }

func (c *column) clause() clause.Column {
	return clause.Column{Table: clause.CurrentTable, Name: c.field.DBName}
}

func (c *column) integer() bool { return isInteger(c.field) }

func inClause[K comparable](col clause.Column, keys []K) clause.IN {
	in := clause.IN{Column: col, Values: make([]any, len(keys))}
	for i, key := range keys {
		in.Values[i] = key
	}
	return in
}

// textIn returns the column's value in a row, which is a pointer to the model.
func (c *column) textIn(row any) string {
	value, _ := c.field.ValueOf(context.Background(), reflect.ValueOf(row).Elem())
	return colkey.TextOf(value)
}

// siblingTextIn is textIn for another column, named as in a scope. It reports
// false if the model does not hold that column's keys.
func (c *column) siblingTextIn(row any, name string) (string, bool) {
	for _, field := range c.model.FieldsByDBName {
		if cluster.ColumnScope(field.DBName) == name && field.Readable && holdsKeys(field) {
			return (&column{c.model, field}).textIn(row), true
		}
	}
	return "", false
}

// values returns the need to hear of the column's values.
func (c *column) values() depend.Need {
	return depend.Need{Role: depend.GiveValues, Table: c.table(), Column: c.field.DBName, Integer: c.integer(), Primary: c.field.PrimaryKey && len(c.model.PrimaryFields) == 1}
}

// items describes the column and the primary key, by which writers find rows again.
func (c *column) items(keyed, filtered bool) []cluster.Item {
	item := func(f *schema.Field, keyed, filtered bool) cluster.Item {
		return cluster.Item{Table: c.table(), Column: cluster.Column{
			Name: f.DBName, Integer: isInteger(f), Primary: f.PrimaryKey && len(c.model.PrimaryFields) == 1, Keyed: keyed, Filtered: filtered,
		}}
	}
	items := []cluster.Item{item(c.field, keyed, filtered)}
	if primary := c.model.PrimaryFields; len(primary) == 1 && primary[0] != c.field && holdsKeys(primary[0]) {
		items = append(items, item(primary[0], true, false))
	}
	return items
}
