package cacheaside

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// maxPadding is the most trailing spaces that a padding entry answers for.
const maxPadding = 1000

// padding is what one key finds with trailing spaces after it, however many.
//
// Padded keys are the one kind of spelling that the database can be asked about
// all at once, because they are neighbours in an index. So past their ration they
// need not be refused: one entry, under the unpadded key, answers for them all.
// As a null marker it says that none finds a row.
type padding[T any] struct {
	// Ignored is true if the column ignores trailing spaces, so that all find Row.
	// Otherwise some row has a padded key of its own, and each must be asked for.
	Ignored bool
	Row     T
}

// paddedKeys returns source.padded for the source of a ByID or ByColumn lookup.
func paddedKeys[T any, K comparable](cache *Cache, rows source[T, K], q rowQuery[T, K], policy Policy) func(context.Context, caller, K) (loaded[T], bool) {
	if policy.Bloom.Keys == 0 || reflect.TypeFor[K]().Kind() != reflect.String {
		return nil
	}
	policy.IgnoreColumns, policy.MaxStale, policy.CheckRate = nil, 0, 0
	src := source[padding[T], string]{
		kind: ofRows, name: rows.name, identity: rows.identity + " padded", scope: rows.scope, column: rows.column,
		tables: rows.tables, queried: rows.queried, maxBatch: 1,
		query: func(tx *gorm.DB, keys []string) []loaded[padding[T]] {
			answer := queryPadding[T](q.withoutSecrets(tx), rows.column, keys[0])
			q.hideKey(&answer.value.Row)
			return []loaded[padding[T]]{answer}
		},
		namedIn: func(log invalidate.RowLog, p padding[T]) bool { return rows.namedIn(log, p.Row) },
	}
	paddings := sync.OnceValues(func() (*reader[padding[T], string], error) {
		rd, err := newReader(cache, src, policy)
		if err == nil {
			rd.start()
		}
		return rd, err
	})
	return func(ctx context.Context, who caller, key K) (loaded[T], bool) {
		text := reflect.ValueOf(key).String()
		bare := strings.TrimRight(text, " ")
		if bare == text || len(text)-len(bare) > maxPadding {
			return loaded[T]{}, false
		}
		rd, err := paddings()
		if err != nil {
			return loaded[T]{err: err}, true
		}
		reads := []keyRead[padding[T], string]{{key: bare, lifetime: rd.lifetime}}
		if err = rd.read(ctx, who, reads); err == nil {
			err = reads[0].err
		}
		return loaded[T]{value: reads[0].value.Row, err: err}, err != nil || reads[0].value.Ignored
	}
}

func queryPadding[T any](tx *gorm.DB, col *column, bare string) loaded[padding[T]] {
	var row T
	err := tx.Where(clause.Eq{Column: col.clause(), Value: bare + " "}).Take(&row).Error
	if err == nil {
		text := col.textIn(&row)
		spaces := utf8.RuneCountInString(text[len(strings.TrimRightFunc(text, unicode.IsSpace)):])
		return loaded[padding[T]]{value: padding[T]{Ignored: spaces != 1, Row: row}}
	}
	if errors.Is(err, gorm.ErrRecordNotFound) {
		err = tx.Where("? BETWEEN ? AND ?", col.clause(), bare+" ", bare+strings.Repeat(" ", maxPadding)).Take(&row).Error
	}
	return loaded[padding[T]]{value: padding[T]{Row: row}, err: err}
}
