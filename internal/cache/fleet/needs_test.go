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
	n.wake, n.OnChange = func() {}, func() {}
	return n
}

func TestNeedIsMetOnceEveryMemberHasPassedItsDeclaration(t *testing.T) {
	n := needsInAFleet()
	n.Want(1, byID, bySKU)
	for _, step := range []struct {
		name string
		do   func()
		all  Progress
		want bool
	}{
		{"before it is declared", func() {}, Progress{"", 5}, false},
		{"found in Redis by a heartbeat", func() { n.Declared(0, byID) }, Progress{"", 5}, false},
		{"declared", func() { n.Declared(7, byID) }, Progress{"", 6}, false},
		{"heard by all", func() {}, Progress{"", 7}, true},
		{"renewed", func() { n.Declared(9, byID) }, Progress{"", 7}, true},
		{"a member joins", func() {}, Progress{}, true},
		{"a reset, on a server whose clock is behind", func() { n.Doubt("next") }, Progress{"next", 1}, false},
		{"declared again", func() { n.Declared(3, byID) }, Progress{"", 9}, false},
		{"heard by all again", func() {}, Progress{"next", 3}, true},
		{"retired", func() { n.Retired(byID) }, Progress{"next", 12}, false},
	} {
		step.do()
		if got := n.meet(step.all); got != step.want {
			t.Errorf("%s: met is %v", step.name, got)
		}
	}
}

func TestOwnNeedIsRenewedAndOneThatNobodyRenewsIsRetired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := needsInAFleet()
		expect := func(when string, declare, retire []depend.Need) {
			t.Helper()
			gotDeclare, gotRetire := n.due()
			if !slices.Equal(gotDeclare, declare) || !slices.Equal(gotRetire, retire) {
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
		expect("once retired", []depend.Need{byID}, nil)
		n.Want(MaxNeeds, bySKU)
		n.Declared(2, byID)
		expect("wanted again", []depend.Need{bySKU}, nil)
	})
}

func TestInstanceDeclaresANeedThatItHasFoundOnceAndAsksIfThatIsMet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, woken := needsInAFleet(), 0
		n.wake = func() { woken++ }
		n.Declared(1, byID)
		time.Sleep(time.Second)
		n.Want(MaxNeeds, byID)
		n.Want(MaxNeeds, byID)
		if declare, _ := n.due(); len(declare) != 1 || woken != 1 {
			t.Errorf("it would declare %v, and has asked for %d heartbeats", declare, woken)
		}
	})
}

func TestRetiredNeedLeavesTheCatalogAfterTheCutoffUnlessItIsDeclaredAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := needsInAFleet()
		expect := func(cutoff time.Time, columns int) {
			t.Helper()
			n.update(cutoff)
			if got := n.Catalog().Table("items").Columns; len(got) != columns || got[0].Name != "id" {
				t.Errorf("the catalog has %+v", got)
			}
		}
		n.Declared(1, byID, bySKU)
		n.Retired(byID, bySKU)
		expect(time.Now(), 2)
		n.Declared(0, byID)
		expect(time.Now().Add(time.Millisecond), 1)
	})
}

func TestMembersInDifferentIncarnationsHaveNoProgressInCommon(t *testing.T) {
	for incarnation, want := range map[string]depend.Position{"old": 5, "new": 0} {
		var v View
		v.add("a", "", `{"catalog": {"incarnation": "old", "position": 9}}`)
		v.add("b", "", `{"catalog": {"incarnation": "`+incarnation+`", "position": 5}}`)
		if v.cataloged.Position != want {
			t.Errorf("beside one in %q: %+v", incarnation, v.cataloged)
		}
	}
}
