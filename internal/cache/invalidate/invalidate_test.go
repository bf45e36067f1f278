package invalidate

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

var (
	id    = cluster.Column{Name: "id", Integer: true, Keyed: true, Filtered: true}
	sku   = cluster.Column{Name: "sku", Keyed: true}
	items = &cluster.Table{Name: "items", Queried: true, Columns: []cluster.Column{id, sku}}
	write = Write{Table: items}
)

func numbers(n int) (values []string) {
	for i := range n {
		values = append(values, strconv.Itoa(i+1))
	}
	return values
}

// The names of version keys and the text of events are shared with other releases.
func TestWhatAChangeSetInvalidatesAndAnnounces(t *testing.T) {
	for name, c := range map[string]struct {
		record           func(*ChangeSet)
		versions, events string
	}{
		"a table":          {func(s *ChangeSet) { s.Touch(write) }, "g:items", ""},
		"a row":            {func(s *ChangeSet) { s.Changed(write, sku, "ABC ") }, "k:items:sku:abc", ""},
		"a new row":        {func(s *ChangeSet) { s.Added(write, id, "7") }, "k:items:id:7", "added items:id 7"},
		"too many rows":    {func(s *ChangeSet) { s.Changed(write, id, numbers(MaxKeys+1)...) }, "g:items:id", ""},
		"too many new":     {func(s *ChangeSet) { s.Added(write, id, numbers(maxAdded+1)...) }, "g:items:id", "lost items:id"},
		"any delete":       {func(s *ChangeSet) { s.Deleted(items) }, "g:items g:items:id g:items:sku", ""},
		"any write":        {func(s *ChangeSet) { s.Anything(items) }, "g:items g:items:id g:items:sku", "lost items:id"},
		"a query's entry":  {func(s *ChangeSet) { s.Entries("=shelf", "a") }, "k:=shelf:a", "changed k:=shelf:a"},
		"a column and row": {func(s *ChangeSet) { s.ChangedUnknown(write, sku); s.Changed(write, sku, "a") }, "g:items:sku", ""},
	} {
		var recorded, merged ChangeSet
		c.record(&recorded)
		merged.Merge(&recorded)
		versions, events := strings.Join(slices.Sorted(slices.Values(merged.Versions(MaxKeys))), " "), strings.Join(EncodeEvents(merged.Events()...), "|")
		if versions != c.versions || events != c.events {
			t.Errorf("%s: %q and %q", name, versions, events)
		}
	}
}

func TestEventsComeBackWholeFromBoundedMessages(t *testing.T) {
	var words []string
	for _, message := range EncodeEvents(Event{Kind: Flushed}, Event{Kind: Added, Scope: "items:id", Keys: numbers(1000)}) {
		for e := range DecodeEvents(message) {
			if len(message) > 2*sharedMessageBytes || e.Kind != Flushed && e.Scope != "items:id" {
				t.Errorf("%+v in a message of %d bytes", e, len(message))
			}
			words = append(words, e.Keys...)
		}
	}
	if !slices.Equal(words, numbers(1000)) {
		t.Errorf("%d words", len(words))
	}
}

// world is an Invalidator on a store in process, with a feed that can fail. It is its own Member.
type world struct {
	*Invalidator
	feedDown, keepsIntents bool
	roundTrip              time.Duration // of a Record
	published              []string
	catalog                *cluster.Catalog
	journaled              int

	mu      sync.Mutex // intents are renewed side by side
	records map[string]string
}

func (w *world) Catalog() *cluster.Catalog { return w.catalog }
func (w *world) Current() bool             { return !w.feedDown }
func (*world) Wake()                       {}

func (w *world) Record(name, changeSet string, ops []store.Op) (bool, error) {
	time.Sleep(w.roundTrip)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.records[name] = changeSet; changeSet == "" {
		delete(w.records, name)
	}
	return true, w.cfg.Requests.Store.Apply(ops)
}

func (w *world) publish(events ...Event) (depend.Position, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.feedDown {
		return 0, errors.New("down")
	}
	w.published = append(w.published, EncodeEvents(events...)...)
	return depend.Position(len(w.published)), nil
}

func inWorld(t *testing.T, test func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) {
		memory, tasks := store.NewMemory(64<<20), background.NewGroup()
		defer memory.Close()
		defer tasks.Stop()
		w := &world{catalog: cluster.NewCatalog(items.Items()), records: map[string]string{}}
		route := Route{Store: memory, Publish: w.publish, Record: w.Record}
		w.Invalidator = New(Config{
			Requests: route, Background: route, Prefix: "p", MaxKeys: MaxKeys, Tasks: tasks, Member: w, Shared: true,
			Apply: func(Event) {}, Journal: func(*ChangeSet) { w.journaled++ }, KeepsIntents: func() bool { return w.keepsIntents },
		})
		test(t, w)
	})
}

// read takes a snapshot for one key of a scope, as a load does.
func (w *world) read(scope, key string) (Snapshot, Shared) {
	var ops []store.Op
	for _, name := range []string{Epoch, ScopeVersion(scope), KeyVersion(scope, key)} {
		ops = append(ops, store.Op{Verb: store.Add, Key: w.StoreKey(name), Value: keytext.Random()})
	}
	_ = w.cfg.Requests.Store.Apply(ops) // it cannot fail in process
	shared := ParseShared([]string{ops[0].Current, ops[1].Current})
	return shared.With(ops[2].Current), shared
}

func (w *world) row(key string) Snapshot {
	snapshot, _ := w.read("items:id", key)
	return snapshot
}

func insertOfRow7() *ChangeSet {
	set := NewChangeSet(cluster.NewCatalog(items.Items()))
	set.Wrote("items")
	set.Added(write, id, "7")
	return set
}

func TestNothingIsCachedBetweenPrepareAndFinish(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		before, other := w.row("7"), w.row("8")
		first, second := w.Prepare(insertOfRow7(), Tracked), w.Prepare(insertOfRow7(), Tracked)
		time.Sleep(10 * IntentTTL) // a slow commit
		if w.row("7").Cacheable() || len(w.published) > 0 {
			t.Errorf("before the commit: %+v, %q", w.row("7"), w.published)
		}
		if err := first.Finish(); err != nil || w.row("7").Cacheable() || !w.CommitsInProgress() {
			t.Errorf("while a second writer commits: %+v, %v", w.row("7"), err)
		}
		if err := second.Finish(); err != nil || !w.row("7").Cacheable() || w.row("7") == before || w.row("8") != other || w.published[0] != "added items:id 7" {
			t.Errorf("afterwards: %+v, %q, %v", w.row("7"), w.published, err)
		}
	})
}

func TestFinishWaitsForTheRemovalUnlessTheIntentIsSureToStay(t *testing.T) {
	many := func(s *ChangeSet) { s.Changed(write, id, numbers(maxLeftBehind+1)...) }
	for name, c := range map[string]struct {
		evicts, waits bool
		commit        time.Duration
		more          func(*ChangeSet)
	}{
		"a row":               {more: func(s *ChangeSet) { s.Touch(write) }},
		"a store that evicts": {evicts: true, waits: true},
		"a slow commit":       {commit: IntentTTL / 4, waits: true},
		"many rows":           {more: many, waits: true},
		"a whole column":      {more: func(s *ChangeSet) { s.ChangedUnknown(write, sku) }, waits: true},
		"a whole query":       {more: func(s *ChangeSet) { s.AllEntries(LookupScope("shelf")) }, waits: true},
	} {
		inWorld(t, func(t *testing.T, w *world) {
			w.keepsIntents, w.roundTrip = !c.evicts, time.Millisecond
			before, set := w.row("7"), insertOfRow7()
			if c.more != nil {
				c.more(set)
			}
			in := w.Prepare(set, Tracked)
			time.Sleep(c.commit)
			if err := in.Finish(); err != nil || w.row("7") == before || w.row("7").Cacheable() != c.waits || len(w.published) == 0 {
				t.Errorf("%s: when Finish returns: %+v, %q, %v", name, w.row("7"), w.published, err)
			}
			if w.Drain(); !w.row("7").Cacheable() || len(w.records) > 0 {
				t.Errorf("%s: afterwards: %+v, records %v", name, w.row("7"), w.records)
			}
		})
	}
}

func TestDeadWritersIntentExpiresAndLeavesANewVersion(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		before := w.row("7")
		w.Prepare(insertOfRow7(), Tracked)
		w.cfg.Tasks.Stop()
		if time.Sleep(IntentTTL); !w.row("7").Cacheable() || w.row("7") == before {
			t.Errorf("%+v", w.row("7"))
		}
	})
}

func TestFailedReportIsSentLaterAndCostsOnlyItsRows(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		written, other := w.row("7"), w.row("8")
		w.feedDown = true
		if w.Invalidate(insertOfRow7()) == nil || w.row("7").Cacheable() || w.Retry() == nil || !w.Pending() || w.journaled != 1 {
			t.Error("the failure was forgotten")
		}
		w.feedDown = false
		if err := w.Retry(); err != nil || w.Pending() || w.published[0] != "added items:id 7" || len(w.records) > 0 {
			t.Errorf("%v, %q, records %v", err, w.published, w.records)
		}
		if now := w.row("7"); !now.Cacheable() || now == written || w.row("8") != other {
			t.Errorf("row 7 has %+v, and row 8 %+v", now, w.row("8"))
		}
	})
}

func TestTooManyPendingRowsWidenToTheirColumn(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		other := w.row("0")
		w.feedDown = true
		for part := range slices.Chunk(numbers(MaxKeys+1), 5000) {
			set := w.NewChangeSet()
			set.Wrote("items")
			set.Added(write, id, part...)
			_ = w.Invalidate(set)
		}
		w.feedDown = false
		if err := w.Retry(); err != nil || w.row("0") == other || slices.Contains(w.published, "all") {
			t.Errorf("%v, %+v", err, w.row("0"))
		}
	})
}

func TestRecordOfADeadWriterAnnouncesItsRows(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		if in := w.Prepare(insertOfRow7(), Tracked); !in.Recorded() || len(w.records) != 1 {
			t.Fatalf("records %v", w.records)
		}
		for _, record := range w.records {
			if err := w.Replay(record); err != nil || fmt.Sprint(w.published) != "[added items:id 7]" {
				t.Errorf("%v, %q", err, w.published)
			}
		}
	})
}

func TestStoredChangeSetCoversWhatItsWriterDidNotKnowOf(t *testing.T) {
	for name, c := range map[string]struct{ stored, versions, events string }{
		"format 1": {
			`{"format":1,"scopes":{"items:id":{"changed":["7"],"added":["7"]}},"written":{"items":null},"catalog":[` +
				`{"table":"items","queried":true},{"table":"items","column":"id","keyed":true,"filtered":true},{"table":"items","column":"sku","keyed":true}]}`,
			"k:items:id:7", "added items:id 7",
		},
		"an update, with no catalog": {`{"format":1,"written":{"items":["stock"]}}`, "g:items g:items:id g:items:sku", ""},
		"an insert, with no catalog": {`{"format":1,"written":{"items":null}}`, "g:items g:items:id g:items:sku", "lost items:id"},
		"another table":              {`{"format":1,"written":{"notes":null}}`, "", ""},
		"a later format":             {`{"format":2}`, "g:items g:items:id g:items:sku", "lost items:id"},
	} {
		var set ChangeSet
		set.Absorb(Decode(Decode(c.stored).Encode()), cluster.NewCatalog(items.Items()))
		versions, events := strings.Join(slices.Sorted(slices.Values(set.Versions(MaxKeys))), " "), strings.Join(EncodeEvents(set.Events()...), "|")
		if versions != c.versions || events != c.events {
			t.Errorf("%s: %q and %q", name, versions, events)
		}
	}
}

func TestRowLogNamesRowsWithoutANewVersionUntilItIsFull(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		before, _ := w.read("items:sku", "abc")
		if err := w.LogRows(items, "sku", "ID", []string{"7", "9"}); err != nil {
			t.Fatal(err)
		}
		after, shared := w.read("items:sku", "abc")
		withID := func(id string) func(string) (string, bool) {
			return func(column string) (string, bool) { return id, column == "id" }
		}
		logged, sameVersions := after.Matches(before.String())
		for claim, holds := range map[string]bool{
			"the stored form":                       shared.Rows == ";1:id:7;1:id:9",
			"older entries keep their versions":     sameVersions && logged == 0,
			"a logged row is named":                 shared.Rows.Names(withID("9")),
			"another is not":                        !shared.Rows.Names(withID("8")),
			"nor is one that was loaded afterwards": !shared.Rows.Since(after.Logged).Names(withID("9")),
			"a row without the column may be":       shared.Rows.Names(func(string) (string, bool) { return "", false }),
			"an unknown format names every row":     RowLog(";2:whatever").Names(withID("8")),
		} {
			if !holds {
				t.Error("not true:", claim)
			}
		}
		err := w.LogRows(items, "sku", "id", numbers(1000))
		if full, _ := w.read("items:sku", "abc"); err != nil || full.Shared == before.Shared || full.Logged != 0 {
			t.Errorf("after an overflow: %+v, %v", full, err)
		}
	})
}

// farStore takes a second for each call.
type farStore struct{ store.Store }

func (s farStore) Apply(ops []store.Op) error {
	time.Sleep(time.Second)
	return s.Store.Apply(ops)
}

func TestFinishOvertakesARenewalAndLeavesNoIntent(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.cfg.Background.Store = farStore{w.cfg.Background.Store}
		var set ChangeSet
		set.Changed(write, id, "7")
		in, began := w.Prepare(&set, Tracked), time.Now()
		renewed := make(chan error)
		go func() { renewed <- in.Renew() }()
		synctest.Wait()
		if err := in.Finish(); err != nil || time.Since(began) > 0 {
			t.Errorf("%v after %v", err, time.Since(began))
		}
		if err := errors.Join(<-renewed, w.Retry()); err != nil {
			t.Fatal(err)
		}
		ops := []store.Op{{Verb: store.Add, Key: w.StoreKey(KeyVersion("items:id", "7")), Value: "new"}}
		if err := w.cfg.Requests.Store.Apply(ops); err != nil || ops[0].Current != "new" || len(w.records) > 0 {
			t.Errorf("the version is %q, with the records %v; %v", ops[0].Current, w.records, err)
		}
	})
}
