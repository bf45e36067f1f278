package cacheaside

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
)

// maxIn is the most keys in one IN query.
const maxIn = 1000

// ByID returns a lookup of the model T by its primary key: an integer, a string
// or a UUID. A write invalidates only the rows that it touches. Lookups that are
// declared alike share their loads, filter, near cache and stats.
func ByID[T any, K comparable](cache *Cache, policy Policy) (*Lookup[T, K], error) {
	l, err := byColumn[T, K](cache, policy, func(model *schema.Schema) (string, error) {
		if len(model.PrimaryFields) != 1 {
			return "", fmt.Errorf("the model has %d primary key fields, not one: use Query", len(model.PrimaryFields))
		}
		return model.PrimaryFields[0].DBName, nil
	})
	if err != nil {
		return nil, fmt.Errorf("cacheaside: ByID[%v]: %w", reflect.TypeFor[T](), err)
	}
	return l, nil
}

// ByColumn returns a lookup of the model T by a column that its tags declare
// unique. With Policy.Partition the column may be part of a wider unique
// index. Keys match as they do in the database, so on a case-insensitive
// column "ABC" finds "abc".
func ByColumn[T any, K comparable](cache *Cache, column string, policy Policy) (*Lookup[T, K], error) {
	l, err := byColumn[T, K](cache, policy, func(model *schema.Schema) (string, error) {
		if field := model.LookUpField(column); field != nil && !isUnique(field, policy.Partition != nil) {
			return "", fmt.Errorf(`%s is not declared unique: tag it gorm:"uniqueIndex", or use Query`, field.Name)
		}
		return column, nil
	})
	if err != nil {
		return nil, fmt.Errorf("cacheaside: ByColumn[%v] %q: %w", reflect.TypeFor[T](), column, err)
	}
	return l, nil
}

func isUnique(field *schema.Field, perTenant bool) bool {
	if field.Unique || field.PrimaryKey && (perTenant || len(field.Schema.PrimaryFields) == 1) {
		return true
	}
	return slices.ContainsFunc(field.Schema.ParseIndexes(), func(index *schema.Index) bool {
		return index.Class == "UNIQUE" && (perTenant || len(index.Fields) == 1) &&
			slices.ContainsFunc(index.Fields, func(o schema.IndexOption) bool { return o.DBName == field.DBName })
	})
}

func byColumn[T any, K comparable](cache *Cache, policy Policy, choose func(*schema.Schema) (string, error)) (*Lookup[T, K], error) {
	if reflect.TypeFor[T]().Kind() != reflect.Struct {
		return nil, errors.New("the model must be a struct type, not a pointer or a slice")
	}
	if policy.Bloom.Column != "" {
		return nil, errors.New("policy: Bloom.Column is only for Query")
	}
	model, err := parseModel(cache.db, new(T))
	if err != nil {
		return nil, err
	}
	name, err := choose(model)
	if err != nil {
		return nil, err
	}
	col, err := newColumn[K](model, name)
	if err != nil {
		return nil, err
	}
	var queried []string
	if len(policy.DependsOn) > 0 {
		if _, queried, err = cache.dependencies(model, policy.DependsOn); err != nil {
			return nil, err
		}
	}
	if policy, err = policy.resolve(); err != nil {
		return nil, err
	}
	secret, secretErr := col.fieldsNamed("SecretColumns", policy.SecretColumns)
	ignored, ignoreErr := col.fieldsNamed("IgnoreColumns", policy.IgnoreColumns)
	if err = cmp.Or(secretErr, ignoreErr); err != nil {
		return nil, err
	}
	if slices.Contains(secret, col.field) && !policy.SecretKeys {
		return nil, fmt.Errorf("policy: SecretColumns has %q, which holds the keys: set SecretKeys too", col.field.DBName)
	}
	q := rowQuery[T, K]{col, secret}
	src := source[T, K]{
		kind:     ofRows,
		name:     col.table() + "." + col.field.DBName,
		identity: model.Table + " by " + col.field.DBName,
		scope:    col.scope(),
		column:   col,
		tables:   sortedSet(append(queried, col.table())...),
		queried:  sortedSet(queried...),
		maxBatch: maxIn,
		query:    q.load,
		namedIn:  q.namedIn,
	}
	if model.AfterFind {
		src.identity += thisBuild()
	}
	src.padded = paddedKeys(cache, src, q, policy)
	if policy.lenient() || policy.SecretKeys {
		src.trackReads(ignored)
	}
	return declare(cache, src, policy)
}

// trackReads has a source of rows invalidated as a QueryMany is. A row's version key
// cannot say which columns were written, or when, and its name shows the row's key.
func (src *source[V, K]) trackReads(ignored []*schema.Field) {
	table := src.column.table()
	src.reads = &readset.Query{Declared: src.tables, HasDependsOn: len(src.queried) > 0, KeyColumns: readset.Columns{table + "." + strings.ToLower(src.column.field.DBName)}}
	for _, field := range ignored {
		src.reads.Ignored = append(src.reads.Ignored, table+"."+strings.ToLower(field.DBName))
	}
	src.identity, src.scope = src.identity+" tracked", invalidate.LookupScope(src.scope)
	src.queried, src.namedIn = nil, nil
}
