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

func (q rowQuery[T, K]) load(tx *gorm.DB, keys []K) []Loaded[T] {
	results := q.find(q.withoutSecrets(tx), keys)
	for i := range results {
		q.hideKey(&results[i].Value)
	}
	return results
}

// withoutSecrets returns a handle that selects none of them but the key, by which rows are matched.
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

func (q rowQuery[T, K]) hideKey(row *T) {
	if slices.Contains(q.secret, q.field) {
		q.field.ReflectValueOf(context.Background(), reflect.ValueOf(row).Elem()).SetZero()
	}
}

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
	// One caller's malformed UUID, say, must not fail those that it was batched with.
	statement.Error = nil // nor keep them from being cached
	byShape := map[keyShape][]int{}
	for i, key := range keys {
		byShape[shapeOf(key)] = append(byShape[shapeOf(key)], i)
	}
	if len(byShape) > 1 {
		for places := range maps.Values(byShape) {
			for i, result := range q.find(tx, pick(keys, places)) {
				results[places[i]] = result
			}
		}
	}
	return results
}

// match hands out the rows of one query to the keys that found them.
func (q rowQuery[T, K]) match(tx *gorm.DB, keys []K, rows []T) []Loaded[T] {
	asked := map[string]bool{}
	for _, key := range keys {
		asked[colkey.Of(colkey.TextOf(key))] = true
	}
	// A collation may equate more than colkey folds. A row that it found for a key
	// of another fold is a stray: any key may have found it, and no writer would
	// invalidate it under that key.
	byText, folded, stray := map[string]T{}, map[string]bool{}, false
	for i := range rows {
		text := q.textIn(&rows[i])
		byText[text], folded[colkey.Of(text)], stray = rows[i], true, stray || !asked[colkey.Of(text)]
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
		text, finds := finds[n]
		if row, loadedToo := byText[text]; finds && loadedToo {
			results[i] = Loaded[T]{Value: row, uncacheable: colkey.Of(text) != colkey.Of(colkey.TextOf(keys[i]))}
		} else if results[i].Err = err; err == nil {
			results[i].Err = gorm.ErrRecordNotFound
		}
	}
	return results
}

// whatEachFinds asks the database, which alone knows its collation, for the text
// of the row that each key finds. It returns those by the key's place. The query is
//
//	SELECT sku, CASE WHEN sku = 'A' THEN 0 WHEN sku = 'B' THEN 1 END, CASE WHEN sku = 'a ' THEN 2 END ...
//
// A CASE stops at its first match, so keys that may find one row go in different ones.
func (q rowQuery[T, K]) whatEachFinds(tx *gorm.DB, keys []K, anyMayCollide bool) (map[int]string, error) {
	var cases []clause.Expr
	used := map[string]int{} // by folded key
	for i, key := range keys {
		class := colkey.Of(colkey.TextOf(key))
		if anyMayCollide {
			class = ""
		}
		if used[class] == len(cases) {
			cases = append(cases, clause.Expr{})
		}
		c := &cases[used[class]]
		c.SQL, c.Vars = c.SQL+" WHEN ? = ? THEN "+strconv.Itoa(i), append(c.Vars, q.clause(), key)
		used[class]++
	}
	list := clause.Expr{SQL: "?", Vars: []any{q.clause()}}
	for n, c := range cases {
		list.SQL, list.Vars = list.SQL+fmt.Sprintf(", CASE%s END AS ginshield_%d", c.SQL, n), append(list.Vars, c.Vars...)
	}
	var rows []map[string]any
	err := tx.Model(new(T)).Clauses(clause.Select{Expression: list}).Where(inClause(q.clause(), keys)).Find(&rows).Error
	finds := map[int]string{}
	for _, row := range rows {
		for n := range cases {
			if place, err := strconv.Atoi(colkey.TextOf(row[fmt.Sprint("ginshield_", n)])); err == nil {
				finds[place] = colkey.TextOf(row[q.field.DBName])
			}
		}
	}
	return finds, err
}

// refusesAKey tells a database or driver that rejects a value from one that is failing.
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

// keyShape groups keys that a column is likely to accept or refuse together.
type keyShape int

const (
	smallInteger keyShape = iota
	mediumInteger
	largeInteger
	hugeInteger // past int64
	uuidText
	asciiText
	basicText // without the characters that MySQL's utf8mb3 lacks
	wideText
	notText
)

func shapeOf[K comparable](key K) keyShape {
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

func pick[K any](keys []K, places []int) []K {
	picked := make([]K, len(places))
	for i, place := range places {
		picked[i] = keys[place]
	}
	return picked
}
