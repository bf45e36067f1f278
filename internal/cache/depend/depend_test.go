package depend

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

const ttl = 16 * time.Second

func row(id int) Rows { return Where("items", "id", fmt.Sprint(id)) }

func update(column string, rows ...Rows) Change { return Change{Assigning(column), rows} }

func setOf(at Position, dependencies ...Dependency) Set {
	var b Builder
	for _, d := range dependencies {
		b.Add(d)
	}
	return b.Set(Start{Position: at}, nil)
}

// Entries and the feed hold these, and are shared with every release that may run beside this one.
func TestStoredForms(t *testing.T) {
	aspects, rows := update("stock", row(7), InTable("items")).Words()
	if got := fmt.Sprint(aspects, rows); got != "3sds3bc9jwpxx,3mjogu9xnwxsf[1vtyzgankrzb0 3j60t92kwl59h]" {
		t.Errorf("a change reads %q", got)
	}
	var b Builder
	b.Add(On("items", ReadingAll(), row(7)))
	need := Need{Role: GiveValues, Table: "items", Column: "id", Integer: true, Primary: true}
	set := b.Set(Start{5, 6}, map[Need]Stamp{need: 9})
	if got := fmt.Sprintf("%x", set); got != "0500000000000000060000000000000012090000000000000031056974656d73026964056974656d7308558272b81a881ef909087cdb8e8a2977e77b" {
		t.Errorf("a set reads %q", got)
	}
	if needs, stamps := set.AllNeeds(); set.Position() != 5 || set.Time() != 6 || !slices.Equal(needs, []Need{need}) || stamps[0] != 9 {
		t.Errorf("it opens as %v, %v", needs, stamps)
	}
}

func TestChangeCountsIfItIsLaterAndSharesAnAspectInEveryDomain(t *testing.T) {
	lamps, red := Where("items", "category", "Lamps"), Where("items", "colour", "red")
	set := setOf(10, Dependency{"items", Reading("price"), [][]Rows{{lamps}, {red}}})
	for name, c := range map[string]struct {
		at     Position
		change Change
		want   Verdict
	}{
		"all of it":      {11, update("PRICE", Where("items", "category", "lamps "), red), Changed},
		"a delete":       {11, Change{AddingOrRemoving(), []Rows{lamps, red}}, Changed},
		"earlier":        {10, update("price", lamps, red), Current},
		"another column": {11, update("stock", lamps, red), Current},
		"one domain":     {11, update("price", lamps), Current},
	} {
		log := NewLog(0, ttl)
		log.Record(c.at, ParseChange(c.change.Words()))
		if got := log.Judge(set).Verdict; got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestOpenIntentBlocksItsRowsUntilItIsClosedOrExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, seven, eight := NewLog(0, ttl), setOf(5, On("items", ReadingAll(), row(7))), setOf(5, On("items", ReadingAll(), row(8)))
		expect := func(when string, want Verdict) {
			t.Helper()
			if got := log.Judge(seven).Verdict; got != want || !log.Judge(eight).Holds() || (log.Settled() == Never) == (want == Current) {
				t.Errorf("%s: got %v, settled at %d", when, got, log.Settled())
			}
		}
		log.Open("a", true, update("stock", row(7)))
		expect("a brief intent", Committing)
		log.Open("b", false, update("stock", row(7)))
		log.Close("a")
		expect("a long one", Unknown)
		log = RestoreLog(string(log.AppendSnapshot(nil)), ttl)
		expect("in a snapshot", Unknown)
		time.Sleep(ttl + time.Second)
		expect("when its writer has died", Current)
	})
}

func TestFullLogCallsTheEntriesThatItCannotJudgeChanged(t *testing.T) {
	log := NewLog(0, ttl)
	for n := 1; n <= Capacity; n++ {
		log.Record(Position(n), update("stock", row(n)))
	}
	for _, log := range []*Log{log, RestoreLog(string(log.AppendSnapshot(nil)), ttl)} {
		judge := func(loadedAt Position, id int) Verdict {
			return log.Judge(setOf(loadedAt, On("items", ReadingAll(), row(id)))).Verdict
		}
		if len(log.last) > Capacity || judge(1, 2) != Changed || judge(Capacity-1, Capacity) != Changed || judge(Capacity-1000, 2) != Current {
			t.Errorf("%d subjects from position %d", len(log.last), log.floor)
		}
	}
}

func TestTooManyChangesBecomeTheWholeTable(t *testing.T) {
	var changes, merged Changes
	for n := range maxSubjects {
		changes.Add("g:items", update("stock", row(n)))
	}
	merged.Merge(&changes)
	var all []Change
	for _, c := range merged.All() {
		all = append(all, c)
	}
	if fmt.Sprint(all) != fmt.Sprint([]Change{Whole("g:items")}) {
		t.Errorf("%d changes", len(all))
	}
}

func TestRangesUpToAKeyHoldEveryEarlierKeyAndFewOthers(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		last := random.Uint64() >> random.IntN(64)
		value := last ^ random.Uint64()>>random.IntN(64)
		for _, descending := range []bool{false, true} {
			ranges := UpTo("items", "id", last, descending)
			holds := func(exact string) bool {
				return slices.ContainsFunc(Around("items", "id", exact), func(r Rows) bool { return slices.Contains(ranges, r) })
			}
			if want := value>>4 == last>>4 || value < last != descending; holds(fmt.Sprint(value)) != want || !holds("-1") {
				t.Fatalf("%d among those up to %d, descending %v: want %v", value, last, descending, want)
			}
		}
	}
}

func FuzzStoredForms(f *testing.F) {
	f.Add(string(setOf(1, On("items", ReadingAll(), row(7)))))
	f.Fuzz(func(t *testing.T, stored string) {
		log := RestoreLog(stored, ttl)
		log.Record(Never, update("stock", row(7)))
		var b Builder
		b.Include(Set(stored))
		if Set(stored).AllNeeds(); log.Judge(b.Set(Start{Position: Set(stored).Position()}, nil)) != log.Judge(Set(stored)) {
			t.Error("a copy is judged otherwise")
		}
	})
}
