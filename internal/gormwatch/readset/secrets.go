package readset

import (
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// docs/policies.md states these two lists. A false alarm costs only that each instance loads for itself.
var (
	// secretParts count anywhere in a name, with or without underscores.
	secretParts = []string{
		"password", "passwd", "passphrase", "passcode", "secret", "token", "credential", "recoverycode", "backupcode",
		"apikey", "accesskey", "authkey", "encryptionkey", "privatekey", "sessionkey", "signingkey",
	}
	// secretWords are too short for that, as "otp" is in "footprint".
	secretWords = []string{"cvv", "otp", "pass", "pin", "pw", "pwd", "salt", "totp"}
)

// LooksSecret reports whether some of the names in a text, such as a query's SQL, says that it holds a secret.
func LooksSecret(text string) bool {
	text = strings.ToLower(text)
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return !unicode.IsLetter(r) }) {
		if slices.Contains(secretWords, word) {
			return true
		}
	}
	joined := strings.ReplaceAll(text, "_", "")
	return slices.ContainsFunc(secretParts, func(part string) bool { return strings.Contains(joined, part) })
}

// FirstListed returns the first of some names in the query that is one of a list of columns, or "".
func (r *Reading) FirstListed(names []string, listed Columns) string {
	if len(listed) == 0 {
		return ""
	}
	tables := slices.Concat(r.TableNames(), r.Sources.Tables, []string{""})
	for _, name := range names {
		parts := strings.Split(strings.ToLower(name), "__") // GORM calls a joined column "Author__name"
		for i := range parts {
			column := strings.Join(parts[i:], "__")
			if slices.ContainsFunc(tables, func(table string) bool { return listed.Has(table, column) }) {
				return name
			}
		}
	}
	return ""
}

// Ingredients returns the columns that the result may hold under another name, or that it may be made of.
// Declared is the tables that the program has said its views and functions read.
func (r *Reading) Ingredients(declared []string) (names []string) {
	if r.Indirect.Obstacle != "" { // views and functions may read their tables in any way
		names = ColumnsOf(r.Schema, slices.Concat(r.Sources.Tables, declared))
	}
	for i := 0; r.Query != nil && i < len(r.Query.Blocks); i++ {
		names = append(names, r.namesReturned(r.Query.Blocks[i], i == 0 && r.Query.Imprecise == "")...)
	}
	return names
}

// ColumnsOf returns all those of some tables. The schema may be nil.
func ColumnsOf(s *dbschema.Schema, tables []string) (names []string) {
	for i := 0; s != nil && i < len(tables); i++ {
		for _, t := range s.Named(tables[i]) {
			names = slices.AppendSeq(names, maps.Keys(t.Columns))
		}
	}
	return names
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
