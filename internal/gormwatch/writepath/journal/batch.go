package journal

import (
	"context"
	"database/sql"
	"maps"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
)

// rowsPerSecond limits how many rows of one table are invalidated one by one, after a burst of invalidate.MaxKeys.
// Past the limit the whole table is invalidated, so that a bulk load does not flood Redis.
const rowsPerSecond = 5000

// batcher turns pages of rows into change sets.
type batcher struct {
	// spent is a token bucket for each table: the time at which it will be full again.
	spent map[string]time.Time
}

// add records a page's changes in a set.
func (b *batcher) add(ctx context.Context, db *sql.DB, s *state, page []row, set *invalidate.ChangeSet) (err error) {
	// MySQL's cascades fire no triggers, so they are followed here. The foreign keys are read after
	// the page, so they include even the newest key that a row in the page has set off.
	var keys dbschema.ForeignKeys
	mayCascade := func(r row) bool { return r.kind != inserted && r.kind != changeSet }
	if s.dialect == sqlscan.MySQL && slices.ContainsFunc(page, mayCascade) {
		keys, err = dbschema.ReadMySQLKeys(ctx, db)
	}
	now := time.Now()
	catalog := set.Catalog()
	seen := map[row]bool{}
	maps.DeleteFunc(b.spent, func(_ string, full time.Time) bool { return full.Before(now) })
	for _, r := range page {
		r = r.understood()
		if r.kind == changeSet {
			set.Absorb(invalidate.Decode(r.data), catalog)
			continue
		}
		withinRate := b.take(r.table, now)
		if !withinRate || s.rewritten[r.table] {
			r = r.widened()
		}
		r.id = 0 // so that rows with the same change are equal
		if !seen[r] {
			seen[r] = true
			addRow(r, keys, set)
		}
	}
	return err
}

// addRow adds a row's change to set, and on MySQL the changes that cascade from it through keys.
func addRow(r row, keys dbschema.ForeignKeys, set *invalidate.ChangeSet) {
	catalog := set.Catalog()
	if r.table == fleet.AnyTable {
		for _, t := range catalog.Tables {
			set.Anything(t)
		}
	} else if t := catalog.Table(r.table); t != nil {
		r.addTo(set, t)
	}
	if children := keys[r.table]; len(children) > 0 {
		stmt := cascade.Statement{Write: r.asWrite(children), Dialect: sqlscan.MySQL, Keys: keys, Catalog: catalog}
		set.Merge(cascade.Of(stmt).Widen())
	}
}

// take spends a token from a table's bucket, and reports false if there is none.
func (b *batcher) take(table string, now time.Time) bool {
	const cost = time.Second / rowsPerSecond
	if b.spent == nil {
		b.spent = map[string]time.Time{}
	}
	backlog := max(b.spent[table].Sub(now), 0) + cost
	if backlog > invalidate.MaxKeys*cost {
		return false
	}
	b.spent[table] = now.Add(backlog)
	return true
}
