package cacheaside

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

var validName = regexp.MustCompile(`^[\w.-]{1,40}$`)

// Query returns a lookup of whatever load returns: a list, a count, a row with
// preloads. The key may be a struct. It learns what each entry depends on from
// the SELECTs that load runs, and a write invalidates only the entries whose
// answer it can change. Only views and functions need Policy.DependsOn.
//
// Load must query through tx, and pass tx.Statement.Context to any lookup
// that it calls. Its gorm.ErrRecordNotFound is cached; other errors are not.
//
// The name identifies the entries across instances. Change it when a deploy
// changes what load returns without changing V.
func Query[V any, K comparable](cache *Cache, name string, load func(tx *gorm.DB, key K) (V, error), policy Policy) (*Lookup[V, K], error) {
	l, err := query(cache, name, load, policy)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: Query %q: %w", name, err)
	}
	return l, nil
}

func query[V any, K comparable](cache *Cache, name string, load func(*gorm.DB, K) (V, error), policy Policy) (*Lookup[V, K], error) {
	if !validName.MatchString(name) || load == nil {
		return nil, errors.New("it needs a loader, and a name of 1 to 40 letters, digits and _.-")
	}
	own := modelOf[V](cache)
	models, tables, err := cache.dependencies(own, policy.DependsOn)
	if err != nil {
		return nil, err
	}
	if own != nil {
		tables = append(tables, sqlscan.TableName(own.Table))
	}
	tables = sortedSet(tables...)
	src := source[V, K]{
		name: name, identity: "query " + name, scope: "=" + name, tables: tables, maxBatch: 1,
		reads: &readset.Query{Declared: tables, HasDependsOn: len(policy.DependsOn) > 0},
		query: func(tx *gorm.DB, keys []K) []loaded[V] {
			value, err := load(tx, keys[0])
			return []loaded[V]{{value: value, err: err}}
		},
	}
	if policy.Bloom != (Bloom{}) {
		if src.column, err = filterColumn[K](models, policy.Bloom.Column); err != nil {
			return nil, fmt.Errorf("policy: Bloom.Column: %w", err)
		}
		src.identity += " filtered"
	}
	if policy, err = policy.resolve(); err != nil {
		return nil, err
	}
	return declare(cache, src, policy)
}

// filterColumn refuses to guess between models: the wrong column would hide rows.
func filterColumn[K comparable](models []*schema.Schema, name string) (*column, error) {
	dot := strings.LastIndexByte(name, '.')
	table, field := name[:max(dot, 0)], name[dot+1:]
	models = slices.DeleteFunc(slices.Clone(models), func(m *schema.Schema) bool {
		return m.LookUpField(field) == nil || table != "" && m.Table != table
	})
	if len(models) == 0 {
		return nil, fmt.Errorf("a query's filter needs a column that holds its keys, and %q is not in the value's model or one in DependsOn", name)
	}
	if slices.ContainsFunc(models, func(m *schema.Schema) bool { return m.Table != models[0].Table }) {
		return nil, fmt.Errorf(`several models have %q: write it as "table.column"`, name)
	}
	return newColumn[K](models[0], field)
}
