package cacheaside

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// ByID returns a lookup of the model T by its primary key, which must be one integer, string or UUID column.
// A write invalidates only the entries of the rows that it touches. Soft-deleted rows are not found. If the
// model's hooks read other tables, list those in Policy.DependsOn.
//
// Lookups that are declared with the same types and policy share their loads, filter, near cache and stats.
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

// ByColumn is like ByID, but looks rows up by a column that the model's tags declare unique. With
// Policy.Partition the column may be part of a wider unique index. Keys match as they do in the database, so
// on a case-insensitive column "ABC" finds "abc".
//
// A column whose collation equates more than case, accents, width and trailing spaces, or whose type rewrites its
// values, is not cached. Examples are utf8mb4_german2_ci and inet.
func ByColumn[T any, K comparable](cache *Cache, column string, policy Policy) (*Lookup[T, K], error) {
	l, err := byColumn[T, K](cache, policy, func(model *schema.Schema) (string, error) {
		if field := model.LookUpField(column); field != nil && !lookup.IsUnique(field, policy.Partition != nil) {
			return "", fmt.Errorf(`%s is not declared unique: tag it gorm:"uniqueIndex", or use Query`, field.Name)
		}
		return column, nil
	})
	if err != nil {
		return nil, fmt.Errorf("cacheaside: ByColumn[%v] %q: %w", reflect.TypeFor[T](), column, err)
	}
	return l, nil
}

// byColumn declares a lookup of T's rows by the column that choose picks from the model.
func byColumn[T any, K comparable](
	cache *Cache, policy Policy, choose func(*schema.Schema) (string, error),
) (*Lookup[T, K], error) {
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
	col, err := lookup.NewColumn[K](model, name)
	if err != nil {
		return nil, err
	}
	var queried []string
	if len(policy.DependsOn) > 0 {
		_, queried, err = cache.dependencies(model, policy.DependsOn)
		if err != nil {
			return nil, err
		}
	}
	policy, err = policy.resolve()
	if err != nil {
		return nil, err
	}
	secret, secretErr := col.FieldsNamed("SecretColumns", policy.SecretColumns)
	_, ignoreErr := col.FieldsNamed("IgnoreColumns", policy.IgnoreColumns)
	err = cmp.Or(secretErr, ignoreErr)
	if err != nil {
		return nil, err
	}
	if slices.Contains(secret, col.Field()) && !policy.SecretKeys {
		return nil, fmt.Errorf("policy: SecretColumns has %q, which holds the keys: set SecretKeys too",
			col.Field().DBName)
	}
	src := lookup.RowsBy[T, K](cache.lookups, col, secret)
	src.Tables = sortedSet(append(queried, col.Table())...)
	src.Queried = sortedSet(queried...)
	if model.AfterFind { // the hook is the program's own code, and shapes the cached value
		src.Identity += thisBuild()
	}
	return declare(cache, src, policy)
}
