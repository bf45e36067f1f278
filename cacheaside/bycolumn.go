package cacheaside

import (
	"errors"
	"fmt"
	"reflect"
	"slices"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// maxIn is the most keys in one IN query.
const maxIn = 1000

// ByID returns a lookup of the model T by its primary key: an integer, a string
// or a UUID. A write invalidates only the rows that it touches.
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
	model, err := cache.parse(new(T))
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
	return newLookup(cache, source[T, K]{
		name:     col.table() + "." + col.field.DBName,
		identity: model.Table + " by " + col.field.DBName,
		scope:    col.scope(),
		column:   col,
		byColumn: true,
		tables:   sortedSet(append(queried, col.table())...),
		queried:  sortedSet(queried...),
		maxBatch: maxIn,
		load:     rowLoader[T, K]{col}.load,
	}, policy)
}

type rowLoader[T any, K comparable] struct{ *column }

func (r rowLoader[T, K]) find(tx *gorm.DB, keys []K) (rows []T, err error) {
	in := clause.IN{Column: r.clause()}
	for _, key := range keys {
		in.Values = append(in.Values, key)
	}
	err = tx.Where(in).Find(&rows).Error
	return rows, err
}

func (r rowLoader[T, K]) load(tx *gorm.DB, keys []K) []loaded[T] {
	rows, err := r.find(tx, keys)
	if err == nil {
		return r.match(tx, keys, rows)
	}
	// If the database answers without the keys, one of them is at fault, such as
	// a malformed UUID. It must not fail the callers that it was batched with.
	if len(keys) > 1 {
		if _, err := r.find(tx, nil); err == nil {
			return append(r.load(tx, keys[:len(keys)/2]), r.load(tx, keys[len(keys)/2:])...)
		}
	}
	return slices.Repeat([]loaded[T]{{err: err}}, len(keys))
}

// match hands out the rows of one query. Where a row was found by other text
// than its own, only the database knows for which key, so it is asked again.
func (r rowLoader[T, K]) match(tx *gorm.DB, keys []K, rows []T) []loaded[T] {
	exact, folded := map[string]int{}, map[string]bool{}
	for i := range rows {
		value, _ := r.field.ValueOf(tx.Statement.Context, reflect.ValueOf(&rows[i]).Elem())
		text, _ := colkey.Exact(value)
		exact[text], folded[colkey.Of(text)] = i, true
	}
	texts, asked := make([]string, len(keys)), map[string]bool{}
	for i, key := range keys {
		texts[i], _ = colkey.Exact(key)
		asked[colkey.Of(texts[i])] = true
	}
	stray := false
	for key := range folded {
		stray = stray || !asked[key]
	}
	results := make([]loaded[T], len(keys))
	for i, text := range texts {
		switch at, found := exact[text]; {
		case found:
			results[i].value = rows[at]
		case !stray && !folded[colkey.Of(text)]:
			results[i].err = gorm.ErrRecordNotFound
		case len(keys) == 1:
			results[i] = loaded[T]{value: rows[0], unkeyed: stray}
		default:
			results[i] = r.load(tx, keys[i:i+1])[0]
		}
	}
	return results
}
