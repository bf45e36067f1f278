package cacheaside

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// maxQueryBatch is the most keys in one load of a QueryMany. It is small, because each key's entry holds the
// dependencies of everything that the batch has read, apart from the rows of the other keys.
const maxQueryBatch = 100

var (
	validName       = regexp.MustCompile(`^[\w.-]{1,40}$`)
	errNameOrLoader = errors.New("it needs a loader, and a name of 1 to 40 letters, digits and _.-")
)

// Query returns a lookup of whatever load returns, such as a list, a count or a row with preloads. The key
// may be a struct. The cache learns what each entry depends on from the SELECTs that load runs, and a write
// invalidates only the entries whose answer it can change. Only views and database functions need
// Policy.DependsOn.
//
// The load function must query through tx, and pass tx.Statement.Context to any lookup that it calls. Its
// result should depend only on the key and the database. If it returns gorm.ErrRecordNotFound, that is cached
// for Policy.NullTTL. Other errors are not cached, and nor is the result of a load in which a statement has
// failed.
//
// The name must be unique in the cache, and has 1 to 40 letters, digits and characters of "_.-". It
// identifies the lookup in Stats, and its entries across the instances that run the same executable. Another
// build keeps entries of its own, since its load function may differ.
//
// If load queries through the program's own handle, or calls a lookup with context.Background(), the cache finds the
// load by its goroutine. It does not see such a read on a goroutine that load has started, nor one through tx.DB() or
// another gorm.Open, nor the hit of a lookup that is given some other context. List the tables of those in
// Policy.DependsOn. A load that is seen to read nothing, and has no DependsOn, is not cached.
func Query[V any, K comparable](
	cache *Cache, name string, load func(tx *gorm.DB, key K) (V, error), policy Policy,
) (*Lookup[V, K], error) {
	l, err := query(cache, name, lookup.OneByOne(load), policy, 1, nil)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: Query %q: %w", name, err)
	}
	return l, nil
}

// QueryMany is Query with a load function that takes up to 100 keys at once, so that the misses of a GetMany
// can be one query, such as a GROUP BY. A key that load leaves out of its map is not found; load must not
// return gorm.ErrRecordNotFound. A key's value must be the same whichever other keys are loaded with it.
//
// The keyColumns name, as "table.column", each column that load matches against the keys with IN, including
// those of preloads. A write to the rows of one key then invalidates that key alone. Whatever else load reads
// counts for all the keys of its batch. At least one column is required, unless the keys are of a type that
// no column can hold, such as a struct.
func QueryMany[V any, K comparable](
	cache *Cache, name string, load func(tx *gorm.DB, keys []K) (map[K]V, error), policy Policy, keyColumns ...string,
) (*Lookup[V, K], error) {
	columns, err := keyColumnsFor[K](keyColumns)
	var l *Lookup[V, K]
	if err == nil {
		l, err = query(cache, name, allAtOnce(load), policy, maxQueryBatch, columns)
	}
	if err != nil {
		return nil, fmt.Errorf("cacheaside: QueryMany %q: %w", name, err)
	}
	return l, nil
}

// keyColumnsFor validates QueryMany's keyColumns for keys of type K, and returns a copy.
func keyColumnsFor[K comparable](names []string) (readset.Columns, error) {
	_, kind := colkey.Exact(*new(K))
	fitsColumn := kind != colkey.Other
	if fitsColumn && len(names) == 0 {
		return nil, errors.New(`name the column that holds the keys, as "table.column"`)
	}
	if !fitsColumn && len(names) > 0 {
		return nil, fmt.Errorf("no column can hold a key of type %v: name none", reflect.TypeFor[K]())
	}
	for _, name := range names {
		if !validColumn.MatchString(name) || !strings.Contains(name, ".") {
			return nil, fmt.Errorf(`key column %q: want "table.column", in lower case`, name)
		}
	}
	return slices.Clone(names), nil
}

// allAtOnce adapts the load function of a QueryMany to a lookup.Query. It returns nil if load is nil.
func allAtOnce[V any, K comparable](load func(*gorm.DB, []K) (map[K]V, error)) lookup.Query[V, K] {
	if load == nil {
		return nil
	}
	return func(tx *gorm.DB, keys []K) []lookup.Loaded[V] {
		var distinct []K // also a copy, so load is free to sort it
		for _, key := range keys {
			if !slices.Contains(distinct, key) {
				distinct = append(distinct, key)
			}
		}
		values, err := load(tx, distinct)
		if errors.Is(err, gorm.ErrRecordNotFound) { // "not found" would be cached for the keys with a value too
			err = fmt.Errorf("the loader says %q of a whole batch: leave the keys that have no value out of its map",
				err.Error())
		}
		answers := make([]lookup.Loaded[V], len(keys))
		for i, key := range keys {
			value, found := values[key]
			answers[i] = lookup.Loaded[V]{Value: value, Err: err}
			if err == nil && !found {
				answers[i].Err = gorm.ErrRecordNotFound
			}
		}
		return answers
	}
}

// query declares the lookup of a Query or a QueryMany.
func query[V any, K comparable](
	cache *Cache, name string, load lookup.Query[V, K], policy Policy, maxBatch int, keyColumns readset.Columns,
) (*Lookup[V, K], error) {
	if !validName.MatchString(name) || load == nil {
		return nil, errNameOrLoader
	}
	policy, err := policy.resolve()
	if err != nil {
		return nil, err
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
	src := lookup.Source[V, K]{
		Kind:     lookup.OfQuery,
		Name:     name,
		Identity: "query " + name + thisBuild(),
		Tables:   tables,
		Reads: &readset.Query{
			Declared:     tables,
			HasDependsOn: len(policy.DependsOn) > 0,
			Ignored:      policy.IgnoreColumns,
			KeyColumns:   keyColumns,
		},
		SecretColumns: policy.SecretColumns,
		MaxBatch:      maxBatch,
		Query:         load,
	}
	if policy.Bloom != (Bloom{}) {
		src.Column, err = filterColumn[K](models, policy.Bloom.Column)
		if err != nil {
			return nil, fmt.Errorf("policy: Bloom.Column: %w", err)
		}
		src.Identity += " filtered"
	}
	return declare(cache, src, policy)
}

// filterColumn finds Bloom.Column among a query's models. It refuses a name that several tables have, since a
// filter of the wrong column would hide rows.
func filterColumn[K comparable](models []*schema.Schema, name string) (*lookup.Column, error) {
	dot := strings.LastIndexByte(name, '.')
	table, field := name[:max(dot, 0)], name[dot+1:]
	models = slices.DeleteFunc(slices.Clone(models), func(m *schema.Schema) bool {
		return m.LookUpField(field) == nil || table != "" && m.Table != table
	})
	if len(models) == 0 {
		return nil, fmt.Errorf("a query's filter needs a column that holds its keys, "+
			"and %q is not in the value's model or one in DependsOn", name)
	}
	if slices.ContainsFunc(models, func(m *schema.Schema) bool { return m.Table != models[0].Table }) {
		return nil, fmt.Errorf(`several models have %q: write it as "table.column"`, name)
	}
	return lookup.NewColumn[K](models[0], field)
}
