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

// What GORM's callbacks make of a context can be seen without the database: GORM can build the SQL and not send it.

// maxReads bounds the kinds of query that are run so for one lookup.
const maxReads = 32

// buildSQL returns the statement that GORM builds for all the rows of a read, in a context with some values and
// no others. It also returns the keys that were asked for.
func (c *Env) buildSQL(read readpath.Read, values []contextValue) (stmt *gorm.Statement, asked []contextValue) {
	r := &recorder{Context: withValues(context.Background(), values)}
	defer func() {
		if cause := recover(); cause != nil { // as a callback may that finds no tenant
			stmt = &gorm.Statement{DB: &gorm.DB{Error: fmt.Errorf("%v", cause)}}
		}
		asked = r.values
	}()
	tx := c.DB.Session(&gorm.Session{DryRun: true, SkipHooks: true, Logger: logger.Discard, Context: r})
	var rows any = new([]map[string]any)
	if read.Model != nil {
		rows = reflect.New(reflect.SliceOf(read.Model.ModelType)).Interface()
		tx = tx.Model(rows)
	} else {
		tx = tx.Table(cmp.Or(read.Table, "unknown"))
	}
	if read.Rows { // whose own method would not return the statement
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

func (a *askedKeys) noteModel(model *schema.Schema) { a.noteRead(readpath.Read{Model: model}) }

// noteRead reports false if there is no room for it.
func (a *askedKeys) noteRead(read readpath.Read) (isNoted bool) {
	if slices.Contains(*a.reads.Load(), read) {
		return true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if reads := *a.reads.Load(); len(reads) < maxReads && !slices.Contains(reads, read) {
		a.reads.Store(with(reads, read))
	}
	return slices.Contains(*a.reads.Load(), read)
}

// builds is what those of a lookup's reads have shown of one context key.
type builds struct {
	reads    int    // how many there were
	asked    bool   // some callback asks for the key
	baseline string // the SQL without any value
}

// build returns all that the callbacks make of some values, and whether they ask for a key.
func (c *Env) build(reads []readpath.Read, values []contextValue, key any) (text string, asked bool) {
	for _, read := range reads {
		stmt, keys := c.buildSQL(read, values)
		_, args, _ := replay.CopyArgs(nil, stmt.Vars)
		query := strings.Fields(sqlComment.ReplaceAllString(stmt.SQL.String(), ""))
		text += fmt.Sprint(c.Handle.IsOtherPool(stmt.ConnPool), query, string(args), stmt.Error != nil)
		asked = asked || slices.ContainsFunc(keys, func(v contextValue) bool { return v.key == key })
	}
	return text, asked
}

// checkCallbacks notes a mistake if a value of the caller's changes the SQL that the callbacks build.
func (rd *reader[V, K]) checkCallbacks(ctx context.Context) {
	a, c := rd.asked, rd.env
	for _, k := range *a.keys.Load() {
		reads, known := *a.reads.Load(), k.builds.Load()
		current := known != nil && known.reads == len(reads)
		if current && !known.asked || k.matters.Load() || k.isTransaction.Load() || ctx.Value(k.key) == nil {
			continue
		}
		text, asked := c.build(reads, a.upTo(ctx, k), k.key)
		if current && text == known.baseline {
			continue
		}
		before, _ := c.build(reads, nil, nil)
		after, _ := c.build(reads, nil, nil)
		k.builds.Store(&builds{len(reads), asked, before})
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
	own, _ := rd.env.buildSQL(readpath.Read{Model: model}, who.values)
	serves = served(own.Error == nil && tableOf(own) == rd.env.DB.Statement.Quote(model.Table) && !rd.env.Handle.IsOtherPool(own.ConnPool))
	shard = rd.tenants.Lock(hash)
	defer shard.Unlock()
	_, found = shard.Get(hash)
	shard.Put(hash, serves, found, 0)
	return bool(serves)
}
