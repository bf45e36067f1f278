package lookup

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
)

// readerOn returns a reader that has a memory and names, and no other layer.
func readerOn[V any, K comparable](m *memory, name string) *reader[V, K] {
	d := declaration[K]{source: Source[string, K]{Kind: OfQuery, Name: name}}
	return &reader[V, K]{env: &Env{}, memory: m, names: d.namer(), values: codec.Must[V]()}
}

func roomyMemory() *memory { return newMemory(1<<20, nil) }

func requestFor[V any, K comparable](rd *reader[V, K], tenant string, key K) load.Request[K] {
	text, own, _ := rd.names.text(key)
	return load.Request[K]{Key: own, Tenant: tenant, EntryKey: rd.names.entryKey(tenant, text)}
}

func encoded[V any](value V) string {
	text, err := codec.Must[V]().Append(nil, &value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// entryAt returns an entry that was loaded at a position of the log, and is fresh for a minute.
func entryAt[V any](position depend.Position, value V) *entry.Entry {
	e := &entry.Entry{Value: encoded(value), RefreshAt: time.Now().Add(time.Minute).UnixMilli()}
	e.Set.Position = position
	return e
}

// fromKept returns the value that a hit would give, or the zero value if memory has no entry.
func fromKept[V any, K comparable](rd *reader[V, K], tenant string, key K) V {
	r := keyRead[V, K]{key: key}
	rd.findKept(caller{tenant: tenant}, &r)
	if r.kept != nil {
		rd.answerFromKept(&r)
	}
	return r.value
}

func TestMemoryKeepsKeysTenantsAndLookupsApart(t *testing.T) {
	shared := roomyMemory()
	titles, authors := readerOn[string, int](shared, "titles"), readerOn[string, int](shared, "authors")
	titles.keep(requestFor(titles, "acme", 7), entryAt(1, "Emma"), nil)
	got := []string{
		fromKept(titles, "acme", 7),
		fromKept(titles, "acme", 8),
		fromKept(titles, "other", 7),
		fromKept(authors, "acme", 7),
	}
	if fmt.Sprintf("%q", got) != `["Emma" "" "" ""]` {
		t.Errorf("got %q", got)
	}
}

func TestEntryUnderAnEqualHashIsNotTakenForTheKeys(t *testing.T) {
	shared := roomyMemory()
	titles, authors := readerOn[string, int](shared, "titles"), readerOn[string, int](shared, "authors")
	titles.keep(requestFor(titles, "", 7), entryAt(1, "Emma"), nil)
	seven, eight := tenantKey[int]{key: 7}, tenantKey[int]{key: 8}
	shared.entries.Set(titles.hash(eight, ""), titles.find(seven, ""))
	shared.entries.Set(authors.hash(seven, ""), titles.find(seven, ""))
	if got := fromKept(titles, "", 8); got != "" {
		t.Errorf("another key has got %q", got)
	}
	if got := fromKept(authors, "", 7); got != "" {
		t.Errorf("another lookup has got %q", got)
	}
}

func TestKeyWithPointersIsFoundByItsValue(t *testing.T) {
	rd := readerOn[string, *int](roomyMemory(), "titles")
	seven, alsoSeven, eight := 7, 7, 8
	rd.keep(requestFor(rd, "", &seven), entryAt(1, "Emma"), nil)
	if equal, other := fromKept(rd, "", &alsoSeven), fromKept(rd, "", &eight); equal != "Emma" || other != "" {
		t.Errorf("an equal key gets %q, and another key %q", equal, other)
	}
}

func TestKeepingNilRemovesTheEntry(t *testing.T) {
	rd := readerOn[string, int](roomyMemory(), "titles")
	request := requestFor(rd, "", 7)
	rd.keep(request, entryAt(1, "Emma"), nil)
	rd.keep(request, nil, nil)
	if e := rd.keptEntry(request); e != nil {
		t.Errorf("memory still has %+v", e)
	}
}

func TestSlowLoadDoesNotReplaceANewerEntryThatIsFresh(t *testing.T) {
	rd := readerOn[string, int](roomyMemory(), "titles")
	request := requestFor(rd, "", 7)
	rd.keep(request, entryAt(2, "newer"), nil)
	rd.keep(request, entryAt(1, "slow"), nil)
	if got := fromKept(rd, "", 7); got != "newer" {
		t.Errorf("beside a fresh entry: got %q", got)
	}

	stale := entryAt(3, "stale")
	stale.RefreshAt = 0
	rd.keep(request, stale, nil)
	rd.keep(request, entryAt(1, "slow"), nil)
	if got := fromKept(rd, "", 7); got != "slow" {
		t.Errorf("beside a stale entry: got %q", got)
	}
}

func TestCallerCannotChangeTheValueInMemory(t *testing.T) {
	rd := readerOn[[]string, int](roomyMemory(), "tags")
	rd.keep(requestFor(rd, "", 7), entryAt(1, []string{"novel"}), nil)
	fromKept(rd, "", 7)[0] = "changed"
	if got := fromKept(rd, "", 7)[0]; got != "novel" {
		t.Errorf("the next caller gets %q", got)
	}
}

func TestMemoryReportsTheEntriesThatItHasNoRoomFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const maxBytes = 10_000
		evicted := make(chan string, 10)
		rd := readerOn[string, int](newMemory(maxBytes, func(m *keptMeta) { evicted <- m.entryKey }), "titles")
		replaced, tooLarge := requestFor(rd, "", 1), requestFor(rd, "", 2)
		rd.keep(replaced, entryAt(1, "first"), nil)
		rd.keep(replaced, entryAt(2, "second"), nil)
		rd.keep(tooLarge, entryAt(2, strings.Repeat("x", maxBytes)), nil)
		synctest.Wait()
		rd.memory.entries.(interface{ CleanUp() }).CleanUp()
		synctest.Wait()
		if n := len(evicted); n != 1 {
			t.Fatalf("%d evictions, want 1", n)
		}
		if got := <-evicted; got != tooLarge.EntryKey {
			t.Errorf("evicted %s, want %s", got, tooLarge.EntryKey)
		}
	})
}
