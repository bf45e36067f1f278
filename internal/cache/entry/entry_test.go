package entry

import (
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/cache/store"
)

var sample = Entry{
	Loader: strings.Repeat("L", store.HeadLen), Endless: true, Timed: true, RefreshAt: 5, ExpiresAt: 9,
	Asked: "keys", Value: "value",
	Set: depend.Set{Needs: []depend.MetNeed{{Stamp: 1}}, Dependencies: []depend.Dependency{depend.OnWhole("items")}},
}

func TestEntryOpensOnlyWholeAndUnderItsKey(t *testing.T) {
	stored := sample.Seal("k")
	got, err := Open("k", stored)
	if err != nil || !reflect.DeepEqual(*got, sample) || store.Head(stored) != sample.Loader {
		t.Errorf("%+v, %v", got, err)
	}
	for name, c := range map[string]struct{ key, stored string }{
		"under another key": {"other", stored},
		"cut short":         {"k", stored[:len(stored)-1]},
		"another head":      {"k", "x" + stored[1:]},
		"another format":    {"k", sample.Loader + "\x04" + stored[store.HeadLen+1:]},
		"empty":             {"k", ""},
	} {
		if _, err := Open(c.key, c.stored); !errors.Is(err, sealed.ErrCorrupt) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func filled(l Lifetime, null bool) *Entry {
	e := &Entry{Null: null}
	l.SetTimes(e, 0)
	return e
}

func TestLifetime(t *testing.T) {
	const second = 1000
	plain := Lifetime{TTL: 100 * time.Second, HardTTL: 200 * time.Second, NullTTL: 10 * time.Second}
	stale, endless := plain, plain
	stale.ServesStale = true
	endless.ServesStale, endless.Endless = true, true
	value, null := filled(plain, false), filled(plain, true)
	if value.RefreshAt != 100*second || value.ExpiresAt != 200*second || null.ExpiresAt != 10*second {
		t.Errorf("%+v, %+v", value, null)
	}
	dueFrom := func(hot bool, at int64) bool { return !plain.Due(value, hot, at-second) && plain.Due(value, hot, at) }
	for claim, holds := range map[string]bool{
		"a fresh entry is served":                  plain.Servable(value, 99*second),
		"a stale one is not":                       !plain.Servable(value, 100*second),
		"unless the lifetime says so":              stale.Servable(value, 100*second),
		"an entry is due at its TTL":               dueFrom(false, 100*second),
		"a hot one a fifth earlier":                dueFrom(true, 80*second),
		"a hot null marker no earlier":             !plain.Due(null, true, 9*second),
		"an entry is due as soon as it is pinned":  endless.Due(value, false, 0),
		"and then lasts for weeks":                 filled(endless, false).ExpiresAt == forever.Milliseconds(),
		"a null marker is not endless, even if so": filled(endless, true).ExpiresAt == 10*second,
	} {
		if !holds {
			t.Error("not true:", claim)
		}
	}
}

func FuzzOpen(f *testing.F) {
	body, _ := entries.Append(nil, &sample)
	f.Add(string(body))
	f.Fuzz(func(t *testing.T, body string) {
		e, err := Open("k", sample.Loader+format.Seal("k", append(sealed.Start(0), body...)))
		if err != nil {
			return
		}
		if again, err := Open("k", e.Seal("k")); err != nil || !reflect.DeepEqual(again, e) {
			t.Errorf("%+v came back as %+v, %v", e, again, err)
		}
	})
}
