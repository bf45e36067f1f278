package fleet

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

var (
	byID  = depend.Need{Role: depend.GiveKeys, Table: "items", Column: "id"}
	bySKU = depend.Need{Role: depend.AnnounceKeys, Table: "items", Column: "sku"}
)

func needsInAFleet() *Needs {
	n := NewNeeds(0)
	n.wake, n.OnGrowth = func() {}, func() {}
	return n
}

func TestNeedIsMetOnceEveryMemberHasPassedItsDeclaration(t *testing.T) {
	n := needsInAFleet()
	n.Want(1, byID, bySKU)
	for _, step := range []struct {
		name string
		do   func()
		upTo depend.Position
		want bool
	}{
		{"before it is declared", func() {}, 5, false},
		{"found in Redis by a heartbeat", func() { n.Declared(0, byID) }, 5, false},
		{"declared", func() { n.Declared(7, byID) }, 6, false},
		{"heard by all", func() {}, 7, true},
		{"renewed", func() { n.Declared(9, byID) }, 7, true},
		{"a member joins", func() {}, 0, true},
		{"a reset", n.Doubt, 10, false},
		{"declared again", func() { n.Declared(11, byID) }, 11, true},
		{"retired", func() { n.Retired(byID) }, 12, false},
	} {
		step.do()
		if got := n.meet(step.upTo); got != step.want {
			t.Errorf("%s: met is %v", step.name, got)
		}
	}
}

func TestOwnNeedIsRenewedAndOneThatNobodyRenewsIsRetired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := needsInAFleet()
		expect := func(when string, declare, retire []depend.Need) {
			t.Helper()
			if gotDeclare, gotRetire := n.due(); !slices.Equal(gotDeclare, declare) || !slices.Equal(gotRetire, retire) {
				t.Errorf("%s: it would declare %v and retire %v", when, gotDeclare, gotRetire)
			}
		}
		n.Want(MaxNeeds, byID)
		expect("at first", []depend.Need{byID}, nil)
		n.Declared(1, byID, bySKU)
		expect("once declared", nil, nil)
		time.Sleep(10 * time.Minute)
		expect("after 10 minutes", []depend.Need{byID}, nil)
		time.Sleep(renewEvery)
		expect("a minute later", []depend.Need{byID}, []depend.Need{bySKU})

		n.Retired(bySKU)
		n.update()
		if columns := n.Catalog().Table("items").Columns; len(columns) != 1 || columns[0].Name != "id" {
			t.Errorf("the catalog has %+v", columns)
		}
	})
}
