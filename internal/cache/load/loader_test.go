package load

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

const queryTime = time.Second

// fleet is loaders that share a store and a database. A value is the number of the query that read it.
type fleet struct {
	t        *testing.T
	store    *store.Memory
	mu       sync.Mutex // guards queries
	queries  [][]int
	slowness time.Duration // added to the first query
}

func inFleet(t *testing.T, test func(t *testing.T, f *fleet)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fleet{t: t, store: store.NewMemory(1 << 20)}
		defer f.store.Close()
		test(t, f)
	})
}

func (f *fleet) instance(slots int, loadWait time.Duration) *Loader[int] {
	env := &Env{
		Store: f.store, Trusted: func() bool { return true }, Slots: NewSlots(slots), Tasks: background.NewGroup(), Logger: slog.New(slog.DiscardHandler),
		LoadWait: loadWait, LoadTimeout: time.Minute, LockTTL: queryTime / 10, MaxValueBytes: 100,
	}
	f.t.Cleanup(func() { env.Tasks.Stop(); env.Tasks.Wait() })
	return New(env, Source[int]{
		Name: "test", MaxBatch: 3, SharedVersions: []string{"epoch"}, Counts: &Counts{},
		Decodes: func(string) bool { return true }, Caching: func() bool { return true },
		Query: func(_ context.Context, keys []int) (results []Result) {
			f.mu.Lock()
			f.queries = append(f.queries, keys)
			number := strconv.Itoa(len(f.queries))
			f.mu.Unlock()
			if time.Sleep(queryTime); number == "1" {
				time.Sleep(f.slowness)
			}
			for range keys {
				results = append(results, Result{Value: number})
			}
			return results
		},
	})
}

// miss does what a reader does that finds no entry, and lets the load get as far as it can.
func (f *fleet) miss(l *Loader[int], key int) *Flight[int] {
	r := Request[int]{Key: key, EntryKey: fmt.Sprint("e", key), VersionKey: fmt.Sprint("v", key), Lifetime: &entry.Lifetime{TTL: time.Hour, HardTTL: time.Hour}}
	values := make([]string, 3)
	_ = f.store.Read([]string{"epoch", r.VersionKey, r.EntryKey}, values) // it cannot fail in process
	r.Seen, r.SeenEntry = invalidate.ParseShared(values[:1]).With(values[1]), store.Head(values[2])
	defer synctest.Wait()
	return l.Load(Caller{Context: func(ctx context.Context) context.Context { return ctx }}, []Request[int]{r})[0]
}

// write acts on the version of key 7.
func (f *fleet) write(verb store.Verb, intent string) {
	_ = f.store.Apply([]store.Op{{Verb: verb, Key: "v7", Value: intent, TTL: time.Hour}})
}

// expect waits for flights, and compares their values and all the queries so far.
func (f *fleet) expect(values, queries string, flights ...*Flight[int]) {
	f.t.Helper()
	var got []string
	for _, flight := range flights {
		switch <-flight.Done; {
		case errors.Is(flight.Err, ErrOverloaded):
			got = append(got, "shed")
		case flight.Stored:
			got = append(got, flight.Entry.Value)
		default:
			got = append(got, flight.Entry.Value+"-uncached")
		}
	}
	if fmt.Sprint(got) != values || fmt.Sprint(f.queries) != queries {
		f.t.Errorf("got %v from the queries %v, want %s from %s", got, f.queries, values, queries)
	}
}

func TestCallersOnAnyInstanceShareALoadThatOutlastsItsLock(t *testing.T) {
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

func TestWriteDuringALoadRefusesItsFillAndStartsAnother(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(2, time.Minute), f.instance(2, time.Minute)
		slow, waiter := f.miss(a, 7), f.miss(b, 7)
		f.write(store.Remove, "")
		f.expect("[1-uncached 1-uncached 2]", "[[7] [7]]", slow, waiter, f.miss(a, 7))
	})
}

func TestNewerResultIsTheOneThatStays(t *testing.T) {
	for _, slowness := range []time.Duration{0, queryTime} { // the void result comes first, or last
		inFleet(t, func(_ *testing.T, f *fleet) {
			a, b := f.instance(1, time.Minute), f.instance(1, time.Minute)
			f.slowness = slowness
			void := f.miss(a, 7)
			f.write(store.Remove, "")
			time.Sleep(queryTime / 2)
			f.expect("[1-uncached 2]", "[[7] [7]]", void, f.miss(b, 7))
			f.expect("[2]", "[[7] [7]]", f.miss(a, 7))
		})
	}
}

func TestValidResultReplacesAVoidOneThatHasStayed(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(1, time.Minute)
		valid := f.miss(a, 7)
		_ = f.store.Apply([]store.Op{{Verb: store.Set, Key: "e7", Value: "its loader has died"}})
		f.expect("[1]", "[[7]]", valid)
		f.expect("[1]", "[[7]]", f.miss(a, 7))
	})
}

// slowLocks is a store on which taking a lock by itself, after a wrong guess, takes long.
type slowLocks struct{ store.Store }

func (s slowLocks) Apply(ops []store.Op) error {
	if len(ops) > 0 && ops[0].Verb == store.Add && strings.Contains(ops[0].Key, ":lock:") {
		time.Sleep(2 * queryTime)
	}
	return s.Store.Apply(ops)
}

func TestVoidResultSparesAnEntryThatCameBeforeItsLock(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(1, time.Minute), f.instance(1, time.Minute)
		a.env.Store = slowLocks{f.store}
		void := f.miss(a, 7)
		f.write(store.Remove, "")
		f.expect("[2-uncached 1]", "[[7] [7]]", void, f.miss(b, 7))
		f.expect("[1]", "[[7] [7]]", f.miss(b, 7))
	})
}

func TestWrongGuessAtTheSnapshotCostsNoLoad(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(1, time.Minute), f.instance(1, time.Minute)
		f.expect("[1 2]", "[[1] [2]]", f.miss(a, 1), f.miss(b, 2))
		_ = f.store.Apply([]store.Op{{Verb: store.Remove, Key: "epoch"}})
		f.expect("[3 3]", "[[1] [2] [7]]", f.miss(a, 7), f.miss(b, 7))
	})
}

func TestDuringACommitCallersShareOnlyALoadThatHasNotStarted(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(2, time.Minute)
		f.write(store.AddIntent, "longW")
		f.expect("[1-uncached 2-uncached 2-uncached]", "[[7] [7]]", f.miss(a, 7), f.miss(a, 7), f.miss(a, 7))
	})
}

func TestKeysThatWaitForASlotAreBatchedAndThenShed(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a := f.instance(1, 3*queryTime/2)
		f.expect("[1 2 2 2 shed]", "[[1] [2 3 4]]", f.miss(a, 1), f.miss(a, 2), f.miss(a, 3), f.miss(a, 4), f.miss(a, 5))
	})
}

func TestInstanceThatWaitsForALockHoldsNoSlot(t *testing.T) {
	inFleet(t, func(_ *testing.T, f *fleet) {
		a, b := f.instance(1, time.Minute), f.instance(1, time.Millisecond)
		f.expect("[1 1 2]", "[[7] [8]]", f.miss(a, 7), f.miss(b, 7), f.miss(b, 8))
	})
}
