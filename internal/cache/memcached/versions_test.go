package memcached

import (
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/testutil"
)

var verdictNames = map[depend.Verdict]string{
	depend.Current: "Current", depend.Changed: "Changed", depend.Committing: "Committing", depend.Unknown: "Unknown",
}

// tracker is a Versions with the steps of loads and writes on the table "items".
type tracker struct {
	*Versions
	t *testing.T
}

func newTracker(t *testing.T, server *testutil.Server) tracker {
	return tracker{&Versions{Store: connect(t, server), Prefix: config.Prefix}, t}
}

func row(id int) depend.Rows { return depend.Where("items", "id", strconv.Itoa(id)) }

func (v tracker) keyOfRow7() string { return v.key(subject{"items", row(7)}) }

func (v tracker) load(known ...depend.Dependency) *depend.Set {
	return &depend.Set{Start: v.Start(known), Dependencies: known}
}

// loadRow returns the set of an entry that depends on one row.
func (v tracker) loadRow(id int) *depend.Set {
	return v.load(depend.On("items", depend.ReadingAll(), row(id)))
}

// loadQuery returns the set of an entry whose load has read a table.
func (v tracker) loadQuery(table string) *depend.Set {
	set := v.load()
	needs := depend.Reporting(table)
	set.Needs = []depend.MetNeed{{Need: needs[0], Stamp: v.Require(needs)[0]}}
	return set
}

// updateOf returns the report of a write to some rows. It is Slow, so that no verdict depends on the test's speed.
func updateOf(ids ...int) invalidate.Report {
	change := depend.Change{Table: "items", Aspects: depend.Assigning("stock")}
	change.Rows = append(change.Rows, depend.InTable("items"))
	for _, id := range ids {
		change.Rows = append(change.Rows, row(id))
	}
	return invalidate.Report{Changes: []depend.Change{change}, Slow: true}
}

func (v tracker) begin(name string, r invalidate.Report) {
	v.t.Helper()
	receipt, err := v.Begin(invalidate.ForRequest, name, r)
	if err != nil || !receipt.Recorded {
		v.t.Fatalf("Begin: %+v, %v", receipt, err)
	}
}

func (v tracker) end(r invalidate.Report, names ...string) {
	v.t.Helper()
	_, err := v.End(invalidate.ForRequest, r, names)
	check(v.t, err)
}

func (v tracker) expect(what string, set *depend.Set, want depend.Verdict) {
	v.t.Helper()
	if got := v.Judge(set, nil, depend.AnyChange).Verdict; got != want {
		v.t.Errorf("%s is %s, want %s", what, verdictNames[got], verdictNames[want])
	}
}

func TestWriteInvalidatesItsRowsAndTheQueriesOfItsTableOnEveryInstance(t *testing.T) {
	server := testutil.Memcached(t)
	reader, writer := newTracker(t, server), newTracker(t, server)
	seven, eight := reader.loadRow(7), reader.loadRow(8)
	items, notes := reader.loadQuery("items"), reader.loadQuery("notes")
	reader.expect("the row before the write", seven, depend.Current)
	reader.expect("the query before the write", items, depend.Current)

	writer.end(updateOf(7))
	reader.expect("the written row", seven, depend.Changed)
	reader.expect("a query of its table", items, depend.Changed)
	reader.expect("another row", eight, depend.Current)
	reader.expect("a query of another table", notes, depend.Current)
	reader.expect("the row, loaded again", reader.loadRow(7), depend.Current)
}

func TestRowIsNotServedUntilItsLastIntentEnds(t *testing.T) {
	v := newTracker(t, testutil.Memcached(t))
	before := v.loadRow(7)
	v.begin("a", updateOf(7))
	v.begin("b", updateOf(7))
	during := v.loadRow(7)
	if before.Version == 0 || during.Version != 0 {
		t.Errorf("the version is %d before the intents and %d during them", before.Version, during.Version)
	}
	v.expect("the row under two intents", before, depend.Unknown)

	v.end(updateOf(7), "a")
	v.expect("the row under one intent", before, depend.Unknown)

	v.end(updateOf(7), "b")
	after := v.loadRow(7)
	v.expect("an entry from before the intents", before, depend.Changed)
	v.expect("an entry from during them", during, depend.Changed)
	v.expect("an entry from after them", after, depend.Current)
}

func TestReadersWaitOnlyForAYoungIntent(t *testing.T) {
	openedAt := func(opened time.Time) string {
		return itemOf(map[string]time.Time{"a": opened.Add(intentTTL)}).Value
	}
	synctest.Test(t, func(t *testing.T) {
		value := openedAt(time.Now())
		time.Sleep(depend.CommitWait - time.Millisecond)
		if got := verdictOn(value, 1); got != depend.Committing {
			t.Errorf("just within CommitWait the verdict is %s", verdictNames[got])
		}
		time.Sleep(time.Millisecond)
		if got := verdictOn(value, 1); got != depend.Unknown {
			t.Errorf("after CommitWait the verdict is %s", verdictNames[got])
		}
	})
}

func TestNextWriteDropsTheExpiredIntentOfADeadWriter(t *testing.T) {
	v := newTracker(t, testutil.Memcached(t))
	expired := itemOf(map[string]time.Time{"dead": time.Now().Add(-time.Second)})
	check(t, v.Store.Write(store.Item{Key: v.keyOfRow7(), Value: expired.Value}))
	v.end(updateOf(7))
	v.expect("a new entry", v.loadRow(7), depend.Current)
}

func TestEvictedVersionDoesNotComeBack(t *testing.T) {
	v := newTracker(t, testutil.Memcached(t))
	old := v.loadRow(7)
	check(t, v.Store.client.Delete(v.keyOfRow7()))
	v.expect("an entry whose version is missing", old, depend.Changed)
	v.loadRow(7)
	v.expect("that entry after another load", old, depend.Changed)
}

func TestEndInvalidatesWhatWasLoadedAfterItsIntentWasEvicted(t *testing.T) {
	v := newTracker(t, testutil.Memcached(t))
	v.begin("a", updateOf(7))
	check(t, v.Store.client.Delete(v.keyOfRow7()))
	oldRow := v.loadRow(7)
	v.end(updateOf(7), "a")
	v.expect("the entry of the old row", oldRow, depend.Changed)
}

func TestWriteOfTooManyRowsInvalidatesTheWholeTable(t *testing.T) {
	ids := make([]int, maxRows+1)
	for i := range ids {
		ids[i] = 100 + i
	}
	if subjectsWritten(updateOf(ids[:maxRows]...))[subject{Table: "items"}] {
		t.Error("maxRows rows count as the whole table")
	}
	v := newTracker(t, testutil.Memcached(t))
	unwritten := v.loadRow(7)
	items, notes := v.loadQuery("items"), v.loadQuery("notes")
	v.end(updateOf(ids...))
	v.expect("a row that was not written", unwritten, depend.Changed)
	v.expect("a query of the table", items, depend.Changed)
	v.expect("a query of another table", notes, depend.Current)
}

func TestPurgesOnlyIgnoresWritesButNotPurges(t *testing.T) {
	v := newTracker(t, testutil.Memcached(t))
	purges, name := depend.Purges("lookup"), depend.Named("7")
	set := v.load(depend.On("items", depend.ReadingAll(), row(7)), depend.On(purges, depend.ReadingAll(), name))
	v.end(updateOf(7))
	if !v.Judge(set, nil, depend.PurgesOnly).Holds() {
		t.Error("a write has invalidated the entry")
	}
	v.end(invalidate.Report{Changes: []depend.Change{{Table: purges, Rows: []depend.Rows{name}}}})
	want := depend.Judgement{Verdict: depend.Changed, Table: purges}
	if got := v.Judge(set, nil, depend.PurgesOnly); got != want {
		t.Errorf("after a purge: got %+v, want %+v", got, want)
	}
}

func TestEntryWithoutNotedVersionsIsInvalid(t *testing.T) {
	v := newTracker(t, testutil.Memcached(t))
	v.expect("an entry from a feed", &depend.Set{Start: depend.Start{Incarnation: "abcdefgh"}}, depend.Changed)
}

func TestOnlyABatchJudgesWithoutTheServer(t *testing.T) {
	server := testutil.Memcached(t)
	v := newTracker(t, server)
	seven, eight := v.loadRow(7), v.loadRow(8)
	v.end(updateOf(8))
	batch := v.Batch([]*depend.Set{seven, eight})
	server.Kill()

	if !batch.Judge(seven, nil, depend.AnyChange).Holds() {
		t.Error("the batch refuses the row that was not written")
	}
	if got := batch.Judge(eight, nil, depend.AnyChange).Verdict; got != depend.Changed {
		t.Errorf("the batch calls the written row %s", verdictNames[got])
	}
	v.expect("an entry outside a batch", seven, depend.Unknown)
	if receipt, err := v.Begin(invalidate.ForRequest, "a", updateOf(7)); err == nil || receipt.Recorded {
		t.Errorf("Begin without a server: %+v, %v", receipt, err)
	}
}
