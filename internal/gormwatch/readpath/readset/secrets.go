package readset

import (
	"slices"
	"strings"
	"unicode"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// These two lists say which names look like secrets, and docs/policies.md repeats them. The only cost of a false
// alarm is that each instance loads the value for itself.
var (
	// secretParts count anywhere in a name, with or without underscores.
	secretParts = []string{
		"password", "passwd", "passphrase", "passcode", "secret", "token", "credential", "recoverycode", "backupcode",
		"apikey", "accesskey", "authkey", "encryptionkey", "privatekey", "sessionkey", "signingkey",
	}
	// secretWords count only as whole words. They are too short to count anywhere: "otp" is in "footprint".
	secretWords = []string{"cvv", "otp", "pass", "pin", "pw", "pwd", "salt", "totp"}
)

// LooksSecret reports whether a text, such as a query's SQL, has a name that suggests a secret.
func LooksSecret(text string) bool {
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return !unicode.IsLetter(r) }) {
		for word != "" {
			first := word[:firstWordLength(word)]
			isFirst := func(secret string) bool { return len(secret) == len(first) && strings.EqualFold(first, secret) }
			if slices.ContainsFunc(secretWords, isFirst) {
				return true
			}
			word = word[len(first):]
		}
	}
	joined := strings.ReplaceAll(strings.ToLower(text), "_", "")
	return slices.ContainsFunc(secretParts, func(part string) bool { return strings.Contains(joined, part) })
}

// firstWordLength returns the length of the first word of a name in camel case: 3 for pinCode, and 4 for TOTPSeed.
func firstWordLength(name string) int {
	isUpper := func(i int) bool { return i >= len(name) || 'A' <= name[i] && name[i] <= 'Z' }
	for i := 1; i < len(name); i++ {
		if isUpper(i) && (!isUpper(i-1) || !isUpper(i+1)) {
			return i
		}
	}
	return len(name)
}

// FirstListed returns the first of names that may be one of the listed columns in a table that the query reads, or
// "".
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

// SourceColumns returns the names of the columns that the query's result may hold, or be computed from. Where that is
// hard to tell, it includes every column of the query's tables. Result is the names of the result's own columns,
// and declared is the tables that the program says its views and functions read.
func (r *Reading) SourceColumns(result, declared []string) []string {
	names := slices.Clone(result)
	if r.Indirect.Obstacle != "" { // views and functions may read their tables in any way
		names = append(names, ColumnsOf(r.Schema, slices.Concat(r.Sources.Tables, declared))...)
	}
	if r.Query == nil {
		return names
	}
	obscure := false
	for i, b := range r.Query.Blocks {
		obscure = obscure || slices.ContainsFunc(b.Sources, renamesColumns)
		for _, out := range b.Outputs {
			showsItsColumns := out.Plain && i == 0 && r.Query.Imprecise == ""
			for _, ref := range out.Refs {
				names = append(names, ref.Name)
				obscure = obscure || ref.Name == allColumns && !showsItsColumns || r.mayBeWholeRow(ref)
			}
		}
	}
	if obscure || slices.ContainsFunc(names, r.isDerived) {
		names = append(names, ColumnsOf(r.Schema, r.TableNames())...)
	}
	return names
}

func renamesColumns(s sqlscan.Source) bool { return s.Unnamed || len(s.Columns) > 0 }

// mayBeWholeRow reports whether ref may name a source, and so stand for all its columns, as in to_json(e).
func (r *Reading) mayBeWholeRow(ref sqlscan.Ref) bool {
	return ref.Qualifier == "" && slices.ContainsFunc(r.Query.Blocks, func(b *sqlscan.Block) bool {
		return slices.ContainsFunc(b.Sources, func(s sqlscan.Source) bool { return s.Alias == ref.Name })
	})
}

func (r *Reading) isDerived(column string) bool {
	for _, t := range r.Tables {
		if t.Columns[strings.ToLower(column)].Derived {
			return true
		}
	}
	return false
}

// ColumnsOf returns the names of all the columns of the tables. The schema may be nil.
func ColumnsOf(s *dbschema.Schema, tables []string) (names []string) {
	for i := 0; s != nil && i < len(tables); i++ {
		for _, t := range s.Named(tables[i]) {
			for _, column := range t.Columns {
				names = append(names, column.Name)
			}
		}
	}
	return names
}
