package lookup

import (
	"context"
	"fmt"
	"hash/maphash"
	"reflect"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/replay"
)

// What GORM's callbacks make of a context can be seen without the database: GORM can build the SQL and not send it.

// maxModels bounds those of one lookup that are run so.
const maxModels = 16

// buildSQL returns the statement that GORM builds for all of a model's rows, in a context with some values and no others.
// It also returns the keys that were asked for.
func (c *Env) buildSQL(model *schema.Schema, values []contextValue) (stmt *gorm.Statement, asked []contextValue) {
	r := &recorder{Context: withValues(context.Background(), values)}
	defer func() {
		if cause := recover(); cause != nil { // as a callback may that finds no tenant
			stmt = &gorm.Statement{DB: &gorm.DB{Error: fmt.Errorf("%v", cause)}}
		}
		asked = r.values
	}()
	tx := c.DB.Session(&gorm.Session{DryRun: true, SkipHooks: true, Logger: logger.Discard, Context: r})
	return tx.Find(reflect.New(reflect.SliceOf(model.ModelType)).Interface()).Statement, nil
}

// tableOf returns the table that a statement selects from, as SQL.
func tableOf(stmt *gorm.Statement) string {
	_, from, _ := strings.Cut(sqlComment.ReplaceAllString(stmt.SQL.String(), ""), " FROM ")
	table, _, _ := strings.Cut(from, " ")
	return table
}

func (a *askedKeys) noteModel(model *schema.Schema) {
	isNew := func() bool { return len(*a.models.Load()) < maxModels && !slices.Contains(*a.models.Load(), model) }
	if !isNew() {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if isNew() {
		a.models.Store(with(*a.models.Load(), model))
	}
}

// builds is what those of a lookup's models have shown of one context key.
type builds struct {
	models   int    // how many there were
	asked    bool   // some callback asks for the key
	baseline string // the SQL without any value
}

// build returns all that the callbacks make of some values, and whether they ask for a key.
func (c *Env) build(models []*schema.Schema, values []contextValue, key any) (text string, asked bool) {
	for _, model := range models {
		stmt, keys := c.buildSQL(model, values)
		_, args, _ := replay.CopyArgs(nil, stmt.Vars)
		query := strings.Fields(sqlComment.ReplaceAllString(stmt.SQL.String(), ""))
		text += fmt.Sprint(c.Plugin.IsOtherPool(stmt.ConnPool), query, string(args), stmt.Error != nil)
		asked = asked || slices.ContainsFunc(keys, func(v contextValue) bool { return v.key == key })
	}
	return text, asked
}

// checkCallbacks notes a mistake if a value of the caller's changes the SQL that the callbacks build.
func (rd *reader[V, K]) checkCallbacks(ctx context.Context) {
	a, c := rd.asked, rd.env
	for _, k := range *a.keys.Load() {
		models, known := *a.models.Load(), k.builds.Load()
		current := known != nil && known.models == len(models)
		if current && !known.asked || k.matters.Load() || k.isTransaction.Load() || ctx.Value(k.key) == nil {
			continue
		}
		text, asked := c.build(models, a.upTo(ctx, k), k.key)
		if current && text == known.baseline {
			continue
		}
		before, _ := c.build(models, nil, nil)
		after, _ := c.build(models, nil, nil)
		k.builds.Store(&builds{len(models), asked, before})
		if asked && text != before && before == after { // otherwise it changes by itself, as with the time
			rd.noteMistake(k)
		}
	}
}

// maxTenants bounds those of one lookup for which it is remembered whether its filter serves them.
const maxTenants = 10_000

type served bool

func (served) Worth(int64) float64 { return 1 }

// filterServes reports whether the filter is of the table that the caller's load would read. A callback may choose
// another for each tenant.
func (rd *reader[V, K]) filterServes(who caller) bool {
	if !rd.env.Monitor.Uniform() {
		return false
	}
	if rd.tenants == nil {
		return true
	}
	hash := maphash.String(seed, who.tenant)
	shard := rd.tenants.Lock(hash)
	serves, found := shard.Get(hash)
	shard.Unlock()
	if found {
		return bool(serves)
	}
	model := rd.source.Column.model
	own, _ := rd.env.buildSQL(model, who.values)
	serves = served(own.Error == nil && tableOf(own) == rd.env.DB.Statement.Quote(model.Table) && !rd.env.Plugin.IsOtherPool(own.ConnPool))
	shard = rd.tenants.Lock(hash)
	defer shard.Unlock()
	_, found = shard.Get(hash)
	shard.Put(hash, serves, found, 0)
	return bool(serves)
}
