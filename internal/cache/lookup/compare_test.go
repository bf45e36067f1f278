package lookup

import (
	"errors"
	"testing"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

type book struct {
	Title, Author string
	Tags          []string
	Cover         []byte
	Stock         map[string]int
}

func shelf(books ...book) load.Result { return load.Result{Entry: entry.Entry{Value: encoded(books)}} }

func TestWhichResultsAgree(t *testing.T) {
	rd := &reader[[]book, int]{values: codec.Must[[]book]()}
	emma, dune := book{Title: "Emma"}, book{Title: "Dune"}
	failed, missing := load.Result{Err: errors.New("down")}, load.Result{Entry: entry.Entry{Null: true}}
	tagged := func(tags ...string) load.Result { return shelf(book{Tags: tags}) }
	stocked := func(last int) load.Result {
		return shelf(book{Stock: map[string]int{"a": 1, "b": 2, "c": 3, "d": 4, "e": last}})
	}
	for _, c := range []struct {
		name            string
		a, b            load.Result
		fixed, anyOrder bool // whether they agree under that ordering
	}{
		{"equal rows", shelf(emma, dune), shelf(emma, dune), true, true},
		{"equal maps", stocked(5), stocked(5), true, true},
		{"both missing", missing, missing, true, true},
		{"both failed", failed, failed, true, true},

		{"rows in another order", shelf(emma, dune), shelf(dune, emma), false, true},
		{"an inner list in another order", tagged("a", "b"), tagged("b", "a"), false, true},

		{"another row", shelf(emma), shelf(dune), false, false},
		{"another row repeated", shelf(emma, emma, dune), shelf(emma, dune, dune), false, false},
		{"another value in a map", stocked(5), stocked(6), false, false},
		{"fields swapped", shelf(emma), shelf(book{Author: "Emma"}), false, false},
		{"bytes swapped", shelf(book{Cover: []byte{1, 2}}), shelf(book{Cover: []byte{2, 1}}), false, false},
		{"one missing", shelf(), missing, false, false},
		{"one failed", missing, failed, false, false},
		{"one corrupt", shelf(), load.Result{Entry: entry.Entry{Value: "\xff"}}, false, false},
	} {
		if got := rd.agree(c.a, c.b, readset.Fixed); got != c.fixed {
			t.Errorf("%s: in a fixed order, got %t", c.name, got)
		}
		if got := rd.agree(c.a, c.b, readset.AnyOrder); got != c.anyOrder {
			t.Errorf("%s: in any order, got %t", c.name, got)
		}
	}
}
