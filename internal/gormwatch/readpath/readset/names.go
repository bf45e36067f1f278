package readset

import (
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const allColumns = "*"

// systemColumns are in no table's list of columns, and change with other columns.
var systemColumns = []string{"rowid", "_rowid_", "_rowid", "oid", "ctid", "xmin", "xmax"}

// maxDepth bounds the search through a recursive common table expression.
const maxDepth = 8

// resolveNames refuses a query with a name that is no column and no alias. On PostgreSQL, x.f may be a call of f(x).
func (r *Reading) resolveNames() {
	for _, b := range r.Query.Blocks {
		for _, ref := range refsOf(b) {
			if ref.Qualifier != "" && r.Schema.HasRoutine(ref.Name) && !r.isStoredColumn(b, ref) {
				r.Indirect.note(UnknownFunction, "it may call the function "+ref.Name)
			} else if !ref.MayBeText && !r.isKnown(b, ref) {
				r.Outdated = true
				r.Refusal.note(NotUnderstood, r.shown(ref)+" is no column of its tables")
			}
		}
	}
}

// shown returns a name for an error message, or a description of it if it may be a value. SQLite takes a name in
// double quotes for a text if no column has that name.
func (r *Reading) shown(ref sqlscan.Ref) string {
	if r.Schema.Dialect == sqlscan.SQLite && ref.Qualifier == "" && r.Query.HasDoubleQuotes {
		return "a name, perhaps a text in double quotes,"
	}
	return ref.Name
}

// refsOf returns every name in a block's clauses.
func refsOf(b *sqlscan.Block) []sqlscan.Ref {
	refs := slices.Concat(b.Where.Refs, b.Order)
	for _, out := range b.Outputs {
		refs = append(refs, out.Refs...)
	}
	for _, s := range b.Sources {
		refs = append(refs, s.On.Refs...)
	}
	return refs
}

// isKnown reports whether ref may be a column, a whole row or an alias, in b or in a block around it.
func (r *Reading) isKnown(b *sqlscan.Block, ref sqlscan.Ref) bool {
	for ; b != nil; b = b.Outer {
		for _, s := range b.Sources {
			isColumn := ref.Covers(s) && (ref.Name == allColumns || r.has(s, ref.Name, 0))
			isWholeRow := ref.Qualifier == "" && ref.Name == s.Alias
			if isColumn || isWholeRow {
				return true
			}
		}
		isAlias := func(out sqlscan.Output) bool { return out.IsCalled(ref) }
		if ref.Qualifier == "" && slices.ContainsFunc(b.Outputs, isAlias) {
			return true
		}
	}
	return false
}

// isStoredColumn reports whether a qualified name is sure to be a column of a real table.
func (r *Reading) isStoredColumn(b *sqlscan.Block, ref sqlscan.Ref) bool {
	for ; b != nil; b = b.Outer {
		for _, s := range b.Sources {
			if t := r.Tables[s.Table]; s.Alias == ref.Qualifier {
				return t != nil && s.Rows == nil && len(s.Columns) == 0 && t.Columns[ref.Name].Name == ref.Name
			}
		}
	}
	return false
}

// has reports whether a source may have a column.
func (r *Reading) has(s sqlscan.Source, name string, depth int) bool {
	switch t := r.Tables[s.Table]; {
	case s.Unnamed || slices.Contains(s.Columns, name):
		return true
	case s.Rows != nil:
		return depth < maxDepth && r.returns(s.Rows, name, depth+1)
	case t == nil:
		return false
	default:
		return len(t.Columns) == 0 || t.Columns[name].Name != "" || slices.Contains(systemColumns, name)
	}
}

// returns reports whether a block's result may have a column.
func (r *Reading) returns(b *sqlscan.Block, name string, depth int) bool {
	for _, out := range b.Outputs {
		if out.Name != allColumns && out.MayBeCalled(name) {
			return true
		}
		for _, s := range b.Sources {
			if out.Name == allColumns && out.Plain && out.Refs[0].Covers(s) && r.has(s, name, depth) {
				return true
			}
		}
	}
	return false
}
