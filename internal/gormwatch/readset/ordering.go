package readset

import (
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Ordering says how much of a result its SQL leaves to the database. Two results that differ in no more are both right.
type Ordering int32

// The orderings, from the least that is left to the most.
const (
	Fixed Ordering = iota
	// AnyOrder leaves the order of the rows, or of those that tie.
	AnyOrder
	// AnyRows lets that order choose among the rows, as under a LIMIT.
	AnyRows
)

// Ordering errs towards AnyRows.
func (r *Reading) Ordering() (o Ordering) {
	if r.Query == nil || r.Query.Imprecise != "" || slices.ContainsFunc(r.Query.Functions, listsItsRows) {
		return AnyRows
	}
	for _, b := range r.Query.Blocks {
		switch {
		case r.goesByPrimaryKey(b):
		case b.Limit > 0 || b.Offset:
			return AnyRows
		default:
			o = AnyOrder
		}
	}
	return o
}

// listsItsRows recognises string_agg, json_arrayagg, group_concat, json_group_array and their like.
func listsItsRows(function string) bool {
	return strings.HasSuffix(function, "agg") || strings.Contains(function, "group_")
}

// goesByPrimaryKey reports whether a block selects one row by that, or sorts by it.
func (r *Reading) goesByPrimaryKey(b *sqlscan.Block) bool {
	if len(b.Sources) != 1 || r.Tables[b.Sources[0].Table] == nil {
		return false
	}
	source := b.Sources[0]
	isKey := func(ref sqlscan.Ref) bool { return ref.Covers(source) && ref.Name == r.Tables[source.Table].Primary }
	isOneKey := func(e sqlscan.Equality) bool { return isKey(e.Column) && len(e.Values) == 1 }
	return b.Direct && slices.ContainsFunc(b.Order, isKey) || slices.ContainsFunc(b.Where.Equalities, isOneKey)
}
