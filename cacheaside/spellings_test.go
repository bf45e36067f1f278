package cacheaside_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const realSKU = "GardenLamp-X"

// spell returns the nth of many spellings that fold like realSKU.
var spell = map[string]func(n int) string{
	"trailing spaces": func(n int) string { return realSKU + strings.Repeat(" ", n) },
	"invisible marks": func(n int) string { return realSKU + strings.Repeat("\u200b", n) },
	"letter case": func(n int) string {
		letters := []byte(realSKU)
		for i := range 10 {
			letters[i] ^= byte(n>>i&1) << 5
		}
		return string(letters)
	},
}

func skuLookup(t *testing.T, w *world) (*gorm.DB, *cacheaside.Lookup[item, string]) {
	check(t, w.outside.Create(&item{ID: 7, SKU: realSKU}).Error)
	db, cache := w.open(defaults)
	bySKU := must(cacheaside.ByColumn[item, string](cache, "sku", filtered))
	cachetest.Ready(t, cache)
	return db, bySKU
}

func TestSpellingsOfOneKeyAreRationed(t *testing.T) {
	t.Parallel()
	for kind, nth := range spell {
		t.Run(kind, func(t *testing.T) {
			bubble(t, 1, func(t *testing.T, w *world) {
				db, bySKU := skuLookup(t, w)
				for n := 1; n <= 300; n++ {
					_, err := bySKU.Get(t.Context(), nth(n))
					isRightlyRefused := errors.Is(err, cacheaside.ErrOverloaded) && kind != "trailing spaces"
					if !errors.Is(err, gorm.ErrRecordNotFound) && !isRightlyRefused {
						t.Fatalf("%q: %v", nth(n), err)
					}
				}
				if queries := w.queries.Load(); queries > 20 {
					t.Errorf("%d queries", queries)
				}

				want(t, "the row's own spelling, in mid-flood", must(bySKU.Get(t.Context(), realSKU)).ID, 7)
				check(t, db.Create(&item{ID: 8, SKU: nth(200)}).Error)
				want(t, "a new row with one of the refused spellings", must(bySKU.Get(t.Context(), nth(200))).ID, 8)
				time.Sleep(time.Minute)
				want(t, "a new ration", failure(bySKU.Get(t.Context(), nth(250))), gorm.ErrRecordNotFound)
			})
		})
	}
}

// A filter does not hold the spelling of a row that another program has added, which must not be hidden.
func TestPaddedRowThatTheFilterCannotVouchForIsNotCalledMissing(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 1)
	db, bySKU := skuLookup(t, w)
	padded := spell["trailing spaces"]
	check(t, db.Create(&item{ID: 8, SKU: strings.ToUpper(padded(200))}).Error)
	for n := 1; n < 200; n++ {
		_, _ = bySKU.Get(t.Context(), padded(n))
	}
	want(t, "refused", errors.Is(failure(bySKU.Get(t.Context(), padded(200))), cacheaside.ErrOverloaded), true)
}

func TestSpellingsInOneGetManyTakeTwoQueries(t *testing.T) {
	t.Parallel()
	type account struct {
		ID    int64
		Login string `gorm:"uniqueIndex;type:text COLLATE NOCASE"`
	}
	w := inProcess(t, 1)
	db, cache := w.open(defaults)
	check(t, errors.Join(db.AutoMigrate(&account{}), db.Create([]account{{1, realSKU}, {2, "other"}}).Error))
	logins := must(cacheaside.ByColumn[account, string](cache, "login", filtered))
	cachetest.Ready(t, cache)
	keys := []string{"OTHER"}
	for n := 1; n <= 300; n++ {
		keys = append(keys, spell["letter case"](n), spell["trailing spaces"](n))
	}
	before := w.queries.Load()
	found := must(logins.GetMany(t.Context(), keys))
	countAndIDs := [3]int64{int64(len(found)), found["OTHER"].ID, found[spell["letter case"](300)].ID}
	want(t, "found", countAndIDs, [3]int64{301, 2, 1})
	want(t, "queries", w.queries.Load()-before, 2)
}

func TestIgnoredCaseIsNotTakenForIgnoredPadding(t *testing.T) {
	t.Parallel()
	type account struct {
		ID    int64
		Login string `gorm:"uniqueIndex;type:text COLLATE NOCASE"`
	}
	db, cache := inProcess(t, 1).open(defaults)
	check(t, errors.Join(db.AutoMigrate(&account{}), db.Create(&account{1, "ABC "}).Error))
	logins := must(cacheaside.ByColumn[account, string](cache, "login", filtered))
	cachetest.Ready(t, cache)
	for n := 1; n < 30; n++ {
		want(t, "found", failure(logins.Get(t.Context(), "abc"+strings.Repeat(" ", n))) == nil, n == 1)
	}
}
