package readset

import (
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Ordering says how much of an answer the SQL leaves to the database, and so how far two correct answers may
// differ.
type Ordering int

// The orderings, from the least that is left open to the most.
const (
	// Fixed means that only one answer is correct.
	Fixed Ordering = iota
	// AnyOrder leaves the order of the rows to the database, or that of the rows which tie.
	AnyOrder
	// AnyRows lets that order change the answer, as under a LIMIT or in a sum of floats. Any write may move rows.
	AnyRows
	// Unrepeatable is for a load that has used more than the database.
	Unrepeatable
)

// Ordering returns how much of the answer the SELECT leaves open. In doubt it returns AnyRows.
func (r *Reading) Ordering() Ordering {
	if r.Query == nil || r.Query.Imprecise != "" || len(r.Query.Blocks) != 1 {
		return AnyRows
	}
	switch b := r.Query.Blocks[0]; {
	case r.goesByPrimaryKey(b):
		return Fixed
	case b.Direct && b.Limit == 0 && !b.Offset:
		return AnyOrder
	}
	return AnyRows
}

// goesByPrimaryKey reports whether a block selects one row by its primary key, or sorts by that key.
func (r *Reading) goesByPrimaryKey(b *sqlscan.Block) bool {
	if len(b.Sources) != 1 || r.Tables[b.Sources[0].Table] == nil {
		return false
	}
	source, primary := b.Sources[0], r.Tables[b.Sources[0].Table].Primary
	isKey := func(ref sqlscan.Ref) bool { return primary != "" && ref.Covers(source) && ref.Name == primary }
	isOneKey := func(e sqlscan.Equality) bool { return isKey(e.Column) && len(e.Values) == 1 }
	return b.Direct && isKey(b.SortedBy) || slices.ContainsFunc(b.Where.Equalities, isOneKey)
}
