package invalidate

import (
	"strings"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// RowLog invalidates rows whose keys in a column are not known.
//
// When another program has changed row 7, nobody can tell which SKU the row had
// before, and so which entry of a lookup by SKU holds it. Rather than empty that
// lookup, "id 7" is appended to the version key of the SKU column. A reader gets
// the log with the version, and drops an entry that was loaded before the log
// named its row. Log and version share a key, so eviction cannot lose the log
// and leave the entries valid. A full log is deleted with its version, which empties the lookup.
//
// Each item reads ";1:<column>:<key>", where 1 is the format.
type RowLog string

const (
	rowLogSeparator = ";"
	rowLogFormat    = "1:"
)

func cutRowLog(value string) (version string, rows RowLog) {
	if at := strings.Index(value, rowLogSeparator); at >= 0 {
		return value[:at], RowLog(value[at:])
	}
	return value, ""
}

// Since returns what was appended after the log had this length.
func (log RowLog) Since(length int) RowLog { return log[min(length, len(log)):] }

// Names reports whether the log may name a row. Value gives the row's value in a
// column, named as in a cluster.Scope, or false if the entry does not hold it.
func (log RowLog) Names(value func(column string) (exact string, ok bool)) bool {
	var lastColumn, rowKey string
	for item := range strings.SplitSeq(strings.TrimPrefix(string(log), rowLogSeparator), rowLogSeparator) {
		item, knownFormat := strings.CutPrefix(item, rowLogFormat)
		if !knownFormat {
			return log != ""
		}
		column, key, _ := strings.Cut(item, ":")
		if column != lastColumn {
			exact, ok := value(column)
			if !ok {
				return true
			}
			lastColumn, rowKey = column, colkey.Of(exact)
		}
		if key == rowKey {
			return true
		}
	}
	return false
}

// LogRows invalidates the entries under one column of a table that hold the
// rows which have, or had, these values in another column.
func (inv *Invalidator) LogRows(t *cluster.Table, under, by string, values []string) error {
	var items strings.Builder
	for _, value := range values {
		items.WriteString(rowLogSeparator + rowLogFormat + cluster.ColumnScope(by) + ":" + colkey.Of(value))
	}
	version := ScopeVersion(cluster.Scope(t.Name, under))
	err := inv.cfg.Requests.Store.Apply([]store.Op{{Verb: store.Append, Key: inv.StoreKey(version), Value: items.String()}})
	if err == nil && t.Near {
		err = inv.broadcast(&inv.cfg.Requests, changedEvent(version))
	}
	if err != nil {
		var set ChangeSet
		set.ChangedUnknown(Write{Table: t}, cluster.Column{Name: under, Keyed: true})
		return inv.Invalidate(&set)
	}
	return nil
}
