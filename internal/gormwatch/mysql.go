package gormwatch

import (
	"database/sql"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// The questions that only MySQL needs asked. None reads a table's rows, so
// none fixes the transaction's snapshot.

// locksGaps reports whether MySQL keeps new rows out of a range that was read FOR UPDATE.
func (r *rowReader) locksGaps() bool {
	ours, ok := r.tx.(*transaction)
	if !ok {
		return false
	}
	if ours.isolation != sql.LevelDefault {
		return ours.isolation >= sql.LevelRepeatableRead
	}
	if known := r.plugin.gapLocks.Load(); known != nil {
		return *known
	}
	rows, err := r.query("SHOW VARIABLES WHERE Variable_name IN ('tx_isolation', 'transaction_isolation')")
	if err != nil || len(rows) == 0 {
		return false
	}
	level, _ := colkey.Exact(rows[0][1])
	locks := !strings.HasPrefix(level, "READ")
	r.plugin.gapLocks.Store(&locks)
	return locks
}

// idStep returns the distance between the ids of one INSERT.
func (r *rowReader) idStep() (int64, error) {
	rows, err := r.query("SELECT @@auto_increment_increment")
	if err != nil {
		return 0, err
	}
	step, _ := colkey.Exact(rows[0][0])
	return strconv.ParseInt(step, 10, 64)
}

// uniqueIndexes returns the columns of every index on which an upsert can
// conflict, or nothing if they are not known. An index on a prefix or an
// expression is listed without that part, since equal values do not find its conflicts.
func (r *rowReader) uniqueIndexes() [][]string {
	const keyName, columnName, subPart = 2, 4, 7
	rows, err := r.query("SHOW INDEX FROM " + r.tableSQL + " WHERE Non_unique = 0")
	if err != nil {
		return nil
	}
	indexes := map[string][]string{}
	for _, row := range rows {
		index, _ := colkey.Exact(row[keyName])
		columns := indexes[index]
		if column, kind := colkey.Exact(row[columnName]); kind == colkey.Text && row[subPart] == nil {
			columns = append(columns, strings.ToLower(column))
		}
		indexes[index] = columns
	}
	return slices.Collect(maps.Values(indexes))
}
