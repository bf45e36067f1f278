package load

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

const queryTime = time.Second

// fleet is a group of loaders that share a store, a log and a database. A value is the number of the query that
// read it.
type fleet struct {
	*depend.Log
	t        *testing.T
	store    store.Store
	mu       sync.Mutex // guards queries
	queries  [][]int
	slowness time.Duration // added to the first query
}

func (f *fleet) Batch([]*depend.Set) depend.View { return f }

func inFleet(t *testing.T, test func(t *testing.T, f *fleet)) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		cfg := redisconn.Config{Prefix: "p", Budget: time.Minute, Logger: testutil.Quiet}
		conn, err := redisconn.New(connect().Client, cfg, redisconn.Needs{})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(conn.Close)
		test(t, &fleet{Log: depend.NewLog(0), t: t, store: store.Redis{Conn: conn}})
	})
}

func row(key int) depend.Dependency { return depend.On("t", depend.ReadingAll(), depend.Rows(key)) }

func (f *fleet) instance(slots int, loadWait time.Duration) *Loader[int] {
	tasks := background.NewGroup()
	f.t.Cleanup(tasks.Wait)
	f.t.Cleanup(tasks.Stop)
	env := &Env{
		Store: f.store, BackgroundStore: f.store, Slots: NewSlots(slots),
		Tasks: tasks, Finishing: tasks, Logger: testutil.Quiet,
		LoadWait: loadWait, LoadTimeout: time.Minute, LockTTL: time.Minute, MaxValueBytes: 100,
	}
	return New(env, Source[int]{
		Name: "test", MaxBatch: 3, Counts: &Counts{}, Query: f.query,
		Decodes: func(string) bool { return true },
		Keep:    func(Request[int], *entry.Entry, <-chan struct{}) {},
		Kept:    func(Request[int]) *entry.Entry { return nil },
	})
}

func (f *fleet) query(_ context.Context, view depend.View, requests []Request[int]) []Result {
	keys, results := make([]int, len(requests)), make([]Result, len(requests))
	f.mu.Lock()
	f.queries = append(f.queries, keys)
	number := len(f.queries)
	for i, r := range requests {
		keys[i], results[i].Value = r.Key, strconv.Itoa(number)
		results[i].Set = depend.Set{Start: view.Start(r.Known), Dependencies: r.Known}
	}
	f.mu.Unlock()
	time.Sleep(queryTime)
	if number == 1 {
		time.Sleep(f.slowness)
	}
	return results
}

type call struct {
	*Flight[int]
	ticket Ticket
}

// miss does what a reader does that finds no entry, and lets the load get as far as it can.
func (f *fleet) miss(l *Loader[int], key int) call {
	r := Request[int]{Key: key, EntryKey: fmt.Sprint("e", key), Known: []depend.Dependency{row(key)}}
	r.Version, r.Lifetime = f.Start(r.Known).Version, &entry.Lifetime{TTL: time.Hour, HardTTL: time.Hour}
	defer synctest.Wait()
	ticket := l.Ticket()
	caller := Caller{View: f, Context: func(ctx context.Context) context.Context { return ctx }}
	return call{l.Load(caller, []Request[int]{r})[0], ticket}
}

func (f *fleet) beginWrite(key int) {
	change := depend.Change{Table: "t", Aspects: depend.ReadingAll(), Rows: []depend.Rows{depend.Rows(key)}}
	f.Apply(f.Position()+1, func(u depend.Update) { u.Open(depend.Opening{Intent: "w", Change: change}) })
}

func (f *fleet) write(key int) {
	f.beginWrite(key)
	f.Apply(f.Position()+1, func(u depend.Update) { u.Close("w") })
}

// expect waits for calls, and compares their values and all the queries so far.
func (f *fleet) expect(values, queries string, calls ...call) {
	f.t.Helper()
	var got []string
	for _, c := range calls {
		<-c.done
		switch {
		case errors.Is(c.Err, ErrOverloaded):
			got = append(got, "shed")
		case c.Serves(c.ticket) || f.Judge(&c.Entry.Set, nil, depend.AnyChange).Holds():
			got = append(got, c.Entry.Value)
		default:
			got = append(got, "again")
		}
	}
	synctest.Wait() // for the fills
	if fmt.Sprint(got) != values || fmt.Sprint(f.queries) != queries {
		f.t.Errorf("got %v from the queries %v, want %s from %s", got, f.queries, values, queries)
	}
}

func TestCallersOnAnyInstanceShareALoad(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(1, time.Minute), f.instance(1, time.Minute)
		f.expect("[1 1 1 1]", "[[7]]", f.miss(a, 7), f.miss(a, 7), f.miss(b, 7), f.miss(b, 7))
	})
}

func TestSecondCheckFindsAFillThatCameMeanwhile(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(1, time.Minute)
		f.expect("[1]", "[[7]]", f.miss(a, 7))
		f.expect("[1]", "[[7]]", f.miss(a, 7))
	})
}

func TestSecondCheckWithoutAStoreFindsWhatMemoryHasGotMeanwhile(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		f.store = store.None{}
		a := f.instance(1, time.Minute)
		var kept *entry.Entry
		a.source.Keep = func(_ Request[int], e *entry.Entry, _ <-chan struct{}) { kept = e }
		a.source.Kept = func(Request[int]) *entry.Entry { return kept }
		f.expect("[1]", "[[7]]", f.miss(a, 7))
		f.expect("[1]", "[[7]]", f.miss(a, 7))
		f.write(7)
		f.expect("[2]", "[[7] [7]]", f.miss(a, 7))
	})
}

func TestCallerAfterAWriteDoesNotWaitForTheLoadFromBeforeIt(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(2, time.Minute)
		slow := f.miss(a, 7)
		f.write(7)
		f.expect("[1 2]", "[[7] [7]]", slow, f.miss(a, 7))
	})
}

func TestNewerResultIsTheOneThatStays(t *testing.T) {
	for _, slowness := range []time.Duration{0, queryTime} { // the outdated result comes first, or last
		inFleet(t, func(_ *testing.T, f *fleet) {
			a, b := f.instance(1, time.Minute), f.instance(1, time.Minute)
			f.slowness = slowness
			outdated := f.miss(a, 7)
			f.write(7)
			time.Sleep(queryTime / 2)
			f.expect("[1 2]", "[[7] [7]]", outdated, f.miss(b, 7))
			f.expect("[2]", "[[7] [7]]", f.miss(a, 7))
		})
	}
}

func TestResultReplacesACorruptEntry(t *testing.T) {
	inFleet(t, func(t *testing.T, f *fleet) {
		a := f.instance(1, time.Minute)
		if err := f.store.Write(store.Item{Key: "e7", Value: "this is no entry at all"}); err != nil {
			t.Fatal(err)
		}
		f.expect("[1]", "[[7]]", f.miss(a, 7))
		f.expect("[1]", "[[7]]", f.miss(a, 7))
	})
}

func TestDuringACommitALoadServesOnlyThoseWhoCameBeforeIt(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(2, time.Minute)
		f.beginWrite(7)
		f.expect("[1 again]", "[[7]]", f.miss(a, 7), f.miss(a, 7))
	})
}

func TestOutdatedEntryServesWhoeverSawItsLoadBeginButNoOtherEntry(t *testing.T) {
	inFleet(t, func(t *testing.T, f *fleet) {
		a, b := f.instance(1, time.Minute), f.instance(1, time.Minute)
		f.beginWrite(7)
		first, waiting := f.miss(a, 7), f.miss(b, 7)
		f.expect("[1]", "[[7]]", first)
		f.expect("[2 2]", "[[7] [7]]", f.miss(a, 7), waiting)
		if !waiting.Uncacheable {
			t.Error("a load that has used it may be cached")
		}
	})
}

func TestCommitOfAnotherRowDoesNotStopTheSharingOfALoad(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(2, time.Minute), f.instance(2, time.Minute)
		f.beginWrite(8)
		f.expect("[1 1 1]", "[[7]]", f.miss(a, 7), f.miss(a, 7), f.miss(b, 7))
	})
}

func TestKeysThatWaitForASlotAreBatchedAndThenShed(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(1, 3*queryTime/2)
		f.expect("[1 2 2 2 shed]", "[[1] [2 3 4]]",
			f.miss(a, 1), f.miss(a, 2), f.miss(a, 3), f.miss(a, 4), f.miss(a, 5))
	})
}

func TestInstanceThatWaitsForALockHoldsNoSlot(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(1, time.Minute), f.instance(1, time.Millisecond)
		f.expect("[1 1 2]", "[[7] [8]]", f.miss(a, 7), f.miss(b, 7), f.miss(b, 8))
	})
}
