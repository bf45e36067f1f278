package lookup

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"reflect"
	"slices"
	"strings"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// A GORM callback may change a query by a value in its context, as one that scopes by tenant does. That can be seen
// without the database, by having GORM build the SQL and not send it. See tenancy.go for why it matters.

// maxQueryKinds bounds the kinds of query, as readpath.Read tells them apart, whose SQL is built for one lookup.
const maxQueryKinds = 32

// buildSQL returns the statement that GORM builds for a kind of query with no conditions, in a context that has the
// given values and no others. It also returns the context keys that the callbacks have asked for.
func (e *Env) buildSQL(read readpath.Read, values []contextValue) (stmt *gorm.Statement, asked []contextValue) {
	r := &recorder{Context: withValues(context.Background(), values)}
	defer func() {
		if cause := recover(); cause != nil { // a callback may panic when it finds no tenant
			stmt = &gorm.Statement{DB: &gorm.DB{Error: fmt.Errorf("%v", cause)}}
		}
		asked = r.values
	}()
	tx := e.DB.Session(&gorm.Session{DryRun: true, SkipHooks: true, Logger: logger.Discard, Context: r})
	var rows any = new([]map[string]any)
	if read.Model != nil {
		rows = reflect.New(reflect.SliceOf(read.Model.ModelType)).Interface()
		tx = tx.Model(rows)
	} else {
		tx = tx.Table(cmp.Or(read.Table, "unknown"))
	}
	if read.Rows { // gorm.DB.Rows would not return the statement, so its callbacks are run directly
		return tx.Callback().Row().Execute(tx.Set("rows", true)).Statement, nil
	}
	return tx.Find(rows).Statement, nil
}

// tableOf returns the table that a statement selects from, as SQL.
func tableOf(stmt *gorm.Statement) string {
	_, from, _ := strings.Cut(sqlComment.ReplaceAllString(stmt.SQL.String(), ""), " FROM ")
	table, _, _ := strings.Cut(from, " ")
	return table
}

// noteModel records that a load has queried a model.
func (a *askedKeys) noteModel(model *schema.Schema) { a.noteRead(readpath.Read{Model: model}) }

// noteRead records a kind of query that a load has made, for checkCallbacks. It reports false if there is no room
// for another kind.
func (a *askedKeys) noteRead(read readpath.Read) (isNoted bool) {
	if slices.Contains(*a.reads.Load(), read) {
		return true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if reads := *a.reads.Load(); len(reads) < maxQueryKinds && !slices.Contains(reads, read) {
		a.reads.Store(appended(reads, read))
	}
	return slices.Contains(*a.reads.Load(), read)
}

// builds is what building the SQL of a lookup's queries has shown about one context key.
type builds struct {
	reads    int    // how many kinds of query were known then; a further kind makes the rest out of date
	asked    bool   // some callback asks for the key
	baseline string // what build returns for a context without values
}

// build returns a text that stands for all that the callbacks make of some kinds of query, in a context with some
// values: the pool, the SQL, the arguments and any failure. It also reports whether a callback has asked for key.
func (e *Env) build(reads []readpath.Read, values []contextValue, key any) (text string, asked bool) {
	for _, read := range reads {
		stmt, keys := e.buildSQL(read, values)
		_, args, _ := replay.CopyArgs(nil, stmt.Vars)
		query := strings.Fields(sqlComment.ReplaceAllString(stmt.SQL.String(), ""))
		text += fmt.Sprint(e.Handle.IsOtherPool(stmt.ConnPool), query, string(args), stmt.Error != nil)
		asked = asked || slices.ContainsFunc(keys, func(v contextValue) bool { return v.key == key })
	}
	return text, asked
}

// checkCallbacks notes a mistake if a value in the caller's context changes the SQL that GORM's callbacks build.
func (rd *reader[V, K]) checkCallbacks(ctx context.Context) {
	a, env := rd.asked, rd.env
	for _, k := range *a.keys.Load() {
		reads := *a.reads.Load()
		known := k.builds.Load()
		current := known != nil && known.reads == len(reads)
		noCallbackAsks := current && !known.asked
		if noCallbackAsks || k.matters.Load() || k.isTransaction.Load() || ctx.Value(k.key) == nil {
			continue
		}
		text, asked := env.build(reads, a.upTo(ctx, k), k.key)
		if current && text == known.baseline {
			continue
		}
		// If two builds without values differ, the SQL changes by itself, as with the time, and proves nothing.
		before, _ := env.build(reads, nil, nil)
		after, _ := env.build(reads, nil, nil)
		k.builds.Store(&builds{reads: len(reads), asked: asked, baseline: before})
		if asked && text != before && before == after {
			rd.noteMistake(k)
		}
	}
}

// maxTenants bounds the tenants for which one lookup remembers the result of filterServes.
const maxTenants = 10_000

// served is whether a lookup's filter may answer for a tenant.
type served bool

// Worth implements boundedmap.Entry. All tenants are worth the same.
func (served) Worth(int64) float64 { return 1 }

// filterServes reports whether the filter was built from the table that the caller's load would read. A callback
// may choose another table or another pool for each tenant.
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
	own, _ := rd.env.buildSQL(readpath.Read{Model: model}, who.values)
	sameTable := own.Error == nil && tableOf(own) == rd.env.DB.Statement.Quote(model.Table)
	serves = served(sameTable && !rd.env.Handle.IsOtherPool(own.ConnPool))
	shard = rd.tenants.Lock(hash)
	defer shard.Unlock()
	_, found = shard.Get(hash)
	shard.Put(hash, serves, found, 0)
	return bool(serves)
}
