package lookup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// maxIn is the most keys in one IN query.
const maxIn = 1000

// rowQuery loads rows by a unique column, for a batch of keys. The number of
// its queries does not grow with the batch, whatever the keys and the rows are.
type rowQuery[T any, K comparable] struct {
	*Column
	secret []*schema.Field
}

// load is the Source.Query of ByID and ByColumn.
func (q rowQuery[T, K]) load(tx *gorm.DB, keys []K) []Loaded[T] {
	results := q.find(q.withoutSecrets(tx), keys)
	for i := range results {
		q.hideKey(&results[i].Value)
	}
	return results
}

// withoutSecrets returns a handle that selects no secret column, except the key's, by which rows are matched to
// keys.
func (q rowQuery[T, K]) withoutSecrets(tx *gorm.DB) *gorm.DB {
	var omitted []string
	for _, field := range q.secret {
		if field != q.field {
			omitted = append(omitted, field.DBName)
		}
	}
	if len(omitted) == 0 {
		return tx
	}
	return tx.Omit(omitted...).Session(&gorm.Session{})
}

// hideKey zeroes the key's field in a row, if the key's column is a secret one.
func (q rowQuery[T, K]) hideKey(row *T) {
	if slices.Contains(q.secret, q.field) {
		q.field.ReflectValueOf(context.Background(), reflect.ValueOf(row).Elem()).SetZero()
	}
}

// find selects the rows of some keys. If the database refuses the value of a key, find asks again for each class of
// keys separately.
func (q rowQuery[T, K]) find(tx *gorm.DB, keys []K) []Loaded[T] {
	var rows []T
	statement := tx.Where(inClause(q.clause(), keys)).Find(&rows)
	err := statement.Error
	if err == nil {
		return q.match(tx, keys, rows)
	}
	results := slices.Repeat([]Loaded[T]{{Err: err}}, len(keys))
	if !refusesAKey(err) {
		return results // a database that is failing is not asked again
	}
	// One caller's malformed UUID, say, must not fail the keys that it was batched with.
	statement.Error = nil // nor may the failed statement keep them from being cached
	byClass := map[keyClass][]int{}
	for i, key := range keys {
		class := classOf(key)
		byClass[class] = append(byClass[class], i)
	}
	if len(byClass) > 1 {
		for indexes := range maps.Values(byClass) {
			for i, result := range q.find(tx, pick(keys, indexes)) {
				results[indexes[i]] = result
			}
		}
	}
	return results
}

// match hands out the rows of one query to the keys that found them. Mostly a row has exactly its key's text. Where
// the collation may have matched another spelling, a second query tells which key has found which row.
func (q rowQuery[T, K]) match(tx *gorm.DB, keys []K, rows []T) []Loaded[T] {
	asked := map[string]bool{}
	for _, key := range keys {
		asked[colkey.Of(colkey.TextOf(key))] = true
	}
	// A collation may equate more than colkey folds. A row that it found for a key
	// of another fold is a stray: any key may have found it, and no writer would
	// invalidate it under that key.
	stray := false
	byText := map[string]T{}
	folded := map[string]bool{} // the folded keys that have a row
	for i := range rows {
		text := q.textIn(&rows[i])
		fold := colkey.Of(text)
		byText[text] = rows[i]
		folded[fold] = true
		stray = stray || !asked[fold]
	}

	results := make([]Loaded[T], len(keys))
	var unsure []int // keys that may have found a row which is spelled otherwise
	for i, key := range keys {
		switch row, found := byText[colkey.TextOf(key)]; {
		case found:
			results[i].Value = row
		case !stray && !folded[colkey.Of(colkey.TextOf(key))]:
			results[i].Err = gorm.ErrRecordNotFound
		case len(keys) == 1:
			results[i] = Loaded[T]{Value: rows[0], uncacheable: stray}
		default:
			unsure = append(unsure, i)
		}
	}
	if len(unsure) == 0 {
		return results
	}
	finds, err := q.whatEachFinds(tx, pick(keys, unsure), stray)
	for n, i := range unsure {
		text, findsARow := finds[n]
		row, loadedToo := byText[text]
		switch {
		case findsARow && loadedToo:
			isStray := colkey.Of(text) != colkey.Of(colkey.TextOf(keys[i]))
			results[i] = Loaded[T]{Value: row, uncacheable: isStray}
		case err != nil:
			results[i].Err = err
		default:
			results[i].Err = gorm.ErrRecordNotFound
		}
	}
	return results
}

// whatEachFinds asks the database, which alone knows its collation, for the text
// of the row that each key finds. It returns the texts by the key's index. The query is
//
//	SELECT sku, CASE WHEN sku = 'A' THEN 0 WHEN sku = 'B' THEN 1 END, CASE WHEN sku = 'a ' THEN 2 END ...
//
// A CASE stops at its first match, so keys that may find the same row go in different CASEs. Those are the keys
// that fold alike, or all keys if anyMayCollide.
func (q rowQuery[T, K]) whatEachFinds(tx *gorm.DB, keys []K, anyMayCollide bool) (map[int]string, error) {
	var cases []clause.Expr
	used := map[string]int{} // for each folded key, how many CASEs have a key of that fold
	for i, key := range keys {
		class := colkey.Of(colkey.TextOf(key))
		if anyMayCollide {
			class = ""
		}
		if used[class] == len(cases) {
			cases = append(cases, clause.Expr{})
		}
		c := &cases[used[class]]
		c.SQL += " WHEN ? = ? THEN " + strconv.Itoa(i)
		c.Vars = append(c.Vars, q.clause(), key)
		used[class]++
	}
	list := clause.Expr{SQL: "?", Vars: []any{q.clause()}}
	for n, c := range cases {
		list.SQL += fmt.Sprintf(", CASE%s END AS ginshield_%d", c.SQL, n)
		list.Vars = append(list.Vars, c.Vars...)
	}
	var rows []map[string]any
	err := tx.Model(new(T)).Clauses(clause.Select{Expression: list}).Where(inClause(q.clause(), keys)).Find(&rows).Error
	finds := map[int]string{}
	for _, row := range rows {
		for n := range cases {
			if index, err := strconv.Atoi(colkey.TextOf(row[fmt.Sprint("ginshield_", n)])); err == nil {
				finds[index] = colkey.TextOf(row[q.field.DBName])
			}
		}
	}
	return finds, err
}

// refusesAKey reports whether an error says that the database or the driver has rejected a value, and not that the
// database is failing.
func refusesAKey(err error) bool {
	var postgres interface{ SQLState() string }
	if errors.As(err, &postgres) {
		return strings.HasPrefix(postgres.SQLState(), "22") // a data exception
	}
	return slices.ContainsFunc([]string{
		"to encode", "converting argument", // pgx and database/sql
		"mix of collations", "Conversion from collation", "Incorrect string value", "Cannot convert string", // MySQL
	}, func(words string) bool { return strings.Contains(err.Error(), words) })
}

// keyClass groups keys that a column is likely to accept or refuse together.
type keyClass int

const (
	smallInteger  keyClass = iota // fits int16
	mediumInteger                 // fits int32
	largeInteger                  // fits int64
	hugeInteger                   // past int64
	uuidText
	asciiText
	basicText // without the characters that MySQL's utf8mb3 lacks
	wideText  // with such characters
	notText   // invalid UTF-8, or with a NUL
)

func classOf[K comparable](key K) keyClass {
	text, kind := colkey.Exact(key)
	n, err := strconv.ParseInt(text, 10, 64)
	above := func(limit rune) bool { return strings.ContainsFunc(text, func(r rune) bool { return r > limit }) }
	switch integer := kind == colkey.Integer; {
	case integer && err != nil:
		return hugeInteger
	case integer && (n < math.MinInt32 || n > math.MaxInt32):
		return largeInteger
	case integer && (n < math.MinInt16 || n > math.MaxInt16):
		return mediumInteger
	case integer:
		return smallInteger
	case !utf8.ValidString(text) || strings.Contains(text, "\x00"):
		return notText
	case above(0xFFFF):
		return wideText
	case above(0x7F):
		return basicText
	case colkey.IsUUID(text):
		return uuidText
	}
	return asciiText
}

// pick returns the keys at some indexes.
func pick[K any](keys []K, indexes []int) []K {
	picked := make([]K, len(indexes))
	for i, index := range indexes {
		picked[i] = keys[index]
	}
	return picked
}
