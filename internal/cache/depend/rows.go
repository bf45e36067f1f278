// Package depend tells whether a write can have changed a cached answer.
//
// Readers and writers both describe data as sets of rows, and aspects of those rows. A query depends on "the
// reviews whose product_id is 7: which there are, and their rating". A write changes "the review whose id is 12:
// its text". The write concerns the query if they share a set of rows and an aspect. Sets and aspects are hashes,
// so a write publishes the same whatever queries exist, and a collision costs only a miss.
//
// Which rows a query returns is known only after its load, so loads and writes are matched by their order:
//
//  1. A load notes the position of the feed, runs, and stores that position in its
//     entry, with what it depends on. See set.go.
//  2. A writer publishes what it changes, as an intent before its commit and
//     again after it. See change.go.
//  3. Each instance follows the feed into a log of the last position at which
//     each subject (one aspect of one set of rows) changed. An entry is valid if
//     none of its subjects has a later position, or an open intent. See log.go
//     and judge.go.
//
// So a write never touches an entry, and knows nothing of queries, types or tenants.
//
// Start in rows.go, which names the sets of rows and the aspects. The interfaces that readers use are in tracker.go.
package depend

import (
	"hash/fnv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// The hashes are stored in entries and sent between instances, so they must stay as they are.

// Rows stands for a set of rows.
type Rows uint64

// Aspect stands for something about a row that a write can change.
type Aspect uint64

func hash(parts ...string) uint64 {
	h := fnv.New64a()
	for _, part := range parts {
		_, _ = h.Write([]byte(part)) // it never fails
		_, _ = h.Write([]byte{0})
	}
	return h.Sum64()
}

// InTable stands for all the rows of a table. Every write to the table names it.
func InTable(table string) Rows { return Rows(hash("table", table)) }

// Where stands for the rows that have a value, given by its exact text, in a column.
func Where(table, column, exact string) Rows {
	return Rows(hash("where", table, strings.ToLower(column), colkey.Of(exact)))
}

// Among returns the Where of each value.
func Among(table, column string, values []string) []Rows {
	rows := make([]Rows, len(values), len(values)+2) // with room for what AmongOrUnknown adds
	for i, value := range values {
		rows[i] = Where(table, column, value)
	}
	return rows
}

// AmongOrUnknown returns Among, plus the rows whose old or new value a writer did not know, since that may have
// been one of the values.
func AmongOrUnknown(table, column string, values []string) []Rows {
	return append(Among(table, column, values), OldUnknown(table, column), NewUnknown(table, column))
}

// OldUnknown stands for rows whose value in a column, before the write, the writer does not know.
func OldUnknown(table, column string) Rows { return Rows(hash("old", table, strings.ToLower(column))) }

// NewUnknown stands for rows whose value in a column, after the write, the writer does not know.
func NewUnknown(table, column string) Rows { return Rows(hash("new", table, strings.ToLower(column))) }

// EveryQuery stands for all the entries that scopes and queries have of a table, so that one purge can invalidate
// them. The entries of ByID and ByColumn are not among them.
func EveryQuery(table string) Rows { return Rows(hash("queries", table)) }

// Purges returns the name of a made-up table, through which explicit invalidations are tracked like writes. A call
// of Invalidate counts as a write to that table, and the entries that the call must reach depend on it. The owner
// is the name of a lookup, or of a real table.
func Purges(owner string) string { return purgesMark + owner }

const purgesMark = "="

// IsPurges reports whether a table's name is from Purges.
func IsPurges(table string) bool { return strings.HasPrefix(table, purgesMark) }

// Named stands for the entries that a purge names by some text, such as their key.
func Named(text string) Rows { return Rows(hash("named", text)) }

var (
	// existence changes when a row is inserted or deleted.
	existence = Aspect(hash("existence"))
	// anything changes with every write.
	anything = Aspect(hash("anything"))
)

// Reading returns the aspects that a query depends on if it reads these columns.
func Reading(columns ...string) []Aspect { return withColumns(existence, columns) }

// ReadingAll returns the aspects that a query depends on if it reads every column.
func ReadingAll() []Aspect { return readingAll }

var readingAll = []Aspect{anything}

// Assigning returns the aspects that an update of these columns changes.
func Assigning(columns ...string) []Aspect { return withColumns(anything, columns) }

// AddingOrRemoving returns the aspects that an insert or a delete changes. Every query depends on one of them.
func AddingOrRemoving() []Aspect { return []Aspect{anything, existence} }

func withColumns(first Aspect, columns []string) []Aspect {
	aspects := append(make([]Aspect, 0, 1+len(columns)), first)
	for _, column := range columns {
		aspects = append(aspects, Aspect(hash("column", strings.ToLower(column))))
	}
	return aspects
}

// subject is one aspect of one set of rows.
type subject uint64

func subjectOf(rows Rows, aspect Aspect) subject { return subject(uint64(rows) ^ uint64(aspect)) }

// wholeTable is the subject of a change that concerns every entry that depends on the table.
const wholeTable subject = 0
