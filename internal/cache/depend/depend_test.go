package depend

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func row(id int) Rows { return Where("items", "id", fmt.Sprint(id)) }

func update(column string, rows ...Rows) Change {
	return Change{Table: "items", Aspects: Assigning(column), Rows: rows}
}

func commit(log *Log, at Position, c Change) {
	open(log, at, Opening{Intent: "w", Change: c})
	log.Apply(at, func(u Update) { u.Close("w") })
}

func open(log *Log, at Position, o Opening) { log.Apply(at, func(u Update) { u.Open(o) }) }

func judge(log *Log, set *Set) Verdict { return log.Judge(set, nil, AnyChange).Verdict }

func rowAt(at Position, id int) *Set { return setOf(at, On("items", ReadingAll(), row(id))) }

func restored(t *testing.T, log *Log) *Log {
	copied, err := RestoreLog(string(log.Snapshot()), log.Position())
	if err != nil {
		t.Fatal(err)
	}
	return copied
}

func setOf(at Position, dependencies ...Dependency) *Set {
	return &Set{Start: Start{Position: at}, Dependencies: dependencies}
}

// The journal stores these hashes, so they must not change.
func TestStoredForm(t *testing.T) {
	change, _ := json.Marshal(update("stock", row(7), InTable("items")))
	const want = `{"table":"items","aspects":[17950934813090415189,17182773459126001167],` +
		`"rows":[8928235806587280252,16737975861690719717]}`
	if string(change) != want {
		t.Errorf("a change reads %s", change)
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
		"all of it":       {11, update("PRICE", Where("items", "category", "lamps "), red), Changed},
		"a delete":        {11, Change{Table: "items", Aspects: AddingOrRemoving(), Rows: []Rows{lamps, red}}, Changed},
		"the whole table": {11, Change{Table: "items", Whole: true}, Changed},
		"another table":   {11, Change{Table: "notes", Whole: true}, Current},
		"earlier":         {10, update("price", lamps, red), Current},
		"another column":  {11, update("stock", lamps, red), Current},
		"one domain":      {11, update("price", lamps), Current},
	} {
		log := NewLog(0)
		commit(log, c.at, c.change)
		if got := judge(log, set); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestOpenIntentBlocksItsRowsAndItsEndRecordsThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, seven, eight := NewLog(0), rowAt(5, 7), rowAt(5, 8)
		expect := func(when string, want Verdict) {
			t.Helper()
			isOpen := want == Committing || want == Unknown
			if got := judge(log, seven); got != want || (log.Start(seven.Dependencies).Version == 0) != isOpen {
				t.Errorf("%s: got %v, and %+v", when, got, log.Start(seven.Dependencies))
			}
			if judge(log, eight) != Current || log.Start(eight.Dependencies).Version != 1 {
				t.Errorf("%s: another row is affected", when)
			}
		}
		open(log, 6, Opening{Intent: "a", Change: update("stock", row(7))})
		expect("a new intent", Committing)
		log.Apply(7, func(u Update) { u.Cancel("a") })
		expect("a rollback", Current)
		open(log, 8, Opening{Intent: "b", Change: update("stock", row(7))})
		time.Sleep(CommitWait)
		expect("an old one", Unknown)
		log = restored(t, log)
		expect("in a snapshot", Unknown)
		log.Apply(9, func(u Update) { u.Close("b") })
		expect("its end", Changed)
	})
}

func TestOwnIntentIsNotOpenedAgainAfterItsEnd(t *testing.T) {
	log, opening := NewLog(0), Opening{Intent: "a", Change: update("stock", row(7))}
	open(log, 1, opening)
	log.Apply(2, func(u Update) { u.Cancel("a") })
	log.OpenAhead(1, opening)
	if got := judge(log, rowAt(2, 7)); got != Current {
		t.Error(got)
	}
}

func TestPositionsCompareOnlyWithinAnIncarnation(t *testing.T) {
	log := NewLog(0)
	entry := &Set{Start: log.Start(nil)}
	log.Apply(0, func(u Update) { u.Reset("next") })
	if judge(log, entry) != Changed || judge(log, &Set{Start: log.Start(nil)}) != Current {
		t.Error("a reset is not told from what follows it")
	}
}

func TestFullLogForgetsOnlyOfItsBusiestTable(t *testing.T) {
	log, note := NewLog(0), Where("notes", "id", "1")
	commit(log, 2, Change{Table: "notes", Aspects: ReadingAll(), Rows: []Rows{note}})
	var memo Memo
	for n := 3; n <= Capacity; n++ {
		commit(log, Position(n), update("stock", row(n)))
		if n%10_000 == 0 && !log.Judge(rowAt(1, 1), &memo, AnyChange).Holds() {
			t.Fatal("an entry that is read all the time has met the floor")
		}
	}
	for _, log := range []*Log{log, restored(t, log)} {
		got := []Verdict{
			judge(log, rowAt(1, 2)),
			judge(log, rowAt(Capacity-1, Capacity)),
			judge(log, rowAt(Capacity-1000, 2)),
			judge(log, setOf(1, On("notes", ReadingAll(), note))),
			judge(log, setOf(1, On("notes", ReadingAll(), Where("notes", "id", "2")))),
		}
		if log.size > Capacity || !slices.Equal(got, []Verdict{Changed, Changed, Current, Changed, Current}) {
			t.Errorf("%d subjects, and the verdicts %v", log.size, got)
		}
	}
}

func TestTooManyChangesBecomeTheWholeTable(t *testing.T) {
	var changes Changes
	for n := range maxSubjects {
		changes.Add(update("stock", row(n)))
	}
	if all := changes.All(); len(all) != 1 || !all[0].Whole {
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
				around := Around("items", "id", exact)
				return slices.ContainsFunc(around, func(r Rows) bool { return slices.Contains(ranges, r) })
			}
			want := value>>4 == last>>4 || (value < last) != descending
			if holds(fmt.Sprint(value)) != want || !holds("-1") {
				t.Fatalf("%d among those up to %d, descending %v: want %v", value, last, descending, want)
			}
		}
	}
}

func FuzzRestoreLog(f *testing.F) {
	log := NewLog(0)
	commit(log, 1, update("stock", row(7)))
	f.Add(string(log.Snapshot()))
	f.Fuzz(func(t *testing.T, stored string) {
		log, err := RestoreLog(stored, 0)
		if err != nil || log.Position() == math.MaxUint64 {
			return
		}
		before := log.Position()
		commit(log, before+1, update("stock", row(7)))
		if judge(log, rowAt(before, 7)) == Current {
			t.Error("it has missed a change")
		}
	})
}
