package readset

import (
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

func (r *Reading) isSecret(secret Columns, name string) bool {
	inTable := func(table string) bool { return secret.Has(table, name) }
	return secret.Has("", name) || slices.ContainsFunc(append(r.TableNames(), r.Sources.Tables...), inTable)
}

// SecretIn returns the first of the names of the query's result that is one of some columns', or "".
func (r *Reading) SecretIn(result []string, secret Columns) string {
	for _, name := range result {
		parts := strings.Split(strings.ToLower(name), "__") // GORM calls a joined column "Author__name"
		for i := range parts {
			if r.isSecret(secret, strings.Join(parts[i:], "__")) {
				return name
			}
		}
	}
	return ""
}

// MayReveal reports whether the result may hold one of some columns under another name, or something made of one.
func (r *Reading) MayReveal(secret Columns) bool {
	isSecret := func(name string) bool { return r.isSecret(secret, name) }
	for _, table := range r.Sources.Tables { // which views and functions may read in any way
		for _, t := range r.Schema.Named(table) {
			if slices.ContainsFunc(slices.Collect(maps.Keys(t.Columns)), isSecret) {
				return true
			}
		}
	}
	for i := 0; r.Query != nil && i < len(r.Query.Blocks); i++ {
		if slices.ContainsFunc(r.namesReturned(r.Query.Blocks[i], i == 0 && r.Query.Imprecise == ""), isSecret) {
			return true
		}
	}
	return false
}

// namesReturned returns the columns that go into a block's outputs, under whatever name.
// The stars of the outermost block are left out, since the result shows what they stand for.
func (r *Reading) namesReturned(b *sqlscan.Block, outermost bool) (names []string) {
	for _, out := range b.Outputs {
		for _, ref := range out.Refs {
			names = append(names, ref.Name)
			for _, s := range b.Sources {
				wholeRow := ref.Qualifier == "" && ref.Name == s.Alias && !r.has(s, ref.Name, 0)
				star := ref.Name == allColumns && ref.Covers(s) && (!outermost || !out.Plain)
				if t := r.Tables[s.Table]; t != nil && (wholeRow || star) {
					names = slices.AppendSeq(names, maps.Keys(t.Columns))
				}
			}
		}
	}
	return names
}
