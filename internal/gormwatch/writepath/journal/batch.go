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

// rowsPerSecond is the most rows of one table that are invalidated one by one, after a
// burst of invalidate.MaxKeys. Past it the table is, so that a bulk load does not flood Redis.
const rowsPerSecond = 5000

// batcher turns pages of rows into change sets.
type batcher struct {
	// spent is a token bucket for each table: the time at which it will be full again.
	spent map[string]time.Time
}

// add records a page's changes in a set.
func (b *batcher) add(ctx context.Context, db *sql.DB, s *state, page []row, set *invalidate.ChangeSet) (err error) {
	// MySQL's cascades fire no triggers. Its keys are read after the page, so none that a row set off is too new.
	var keys dbschema.ForeignKeys
	if s.dialect == sqlscan.MySQL && slices.ContainsFunc(page, func(r row) bool { return r.kind != inserted && r.kind != changeSet }) {
		keys, err = dbschema.ReadMySQLKeys(ctx, db)
	}
	now, catalog, seen := time.Now(), set.Catalog(), map[row]bool{}
	maps.DeleteFunc(b.spent, func(_ string, full time.Time) bool { return full.Before(now) })
	for _, r := range page {
		r = r.understood()
		if r.kind == changeSet {
			set.Absorb(invalidate.Decode(r.data), catalog)
			continue
		}
		if !b.take(r.table, now) || s.rewritten[r.table] {
			r = r.widened()
		}
		r.id = 0
		if !seen[r] {
			seen[r] = true
			addRow(r, keys, set)
		}
	}
	return err
}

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
		set.Merge(cascade.Of(cascade.Statement{Write: r.asWrite(children), Dialect: sqlscan.MySQL, Keys: keys, Catalog: catalog}).Widen())
	}
}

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
