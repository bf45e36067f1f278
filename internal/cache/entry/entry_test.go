package entry

import (
	"encoding/hex"
	"errors"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/sealed"
)

var snapshot = invalidate.Snapshot{Shared: "shared", Key: "key"}

func TestStoredForm(t *testing.T) {
	const header = "06" + "0500000000000000" + "0900000000000000" + "0900" + "0400" + "04000000"
	e := Entry{Endless: true, Timed: true, RefreshAt: 5, ExpiresAt: 9, Value: "value", Snapshot: "sharedkey", Dependencies: "rows", Asked: "keys"}
	stored := e.Seal("k", snapshot)
	body, err := sealed.Format(4).Open("k", stored)
	if err != nil || hex.EncodeToString([]byte(body[:headerLen])) != header || body[headerLen:] != "sharedkeykeysrowsvalue" {
		t.Errorf("%q, %v", body, err)
	}
	if got, err := Open("k", stored, snapshot, 1); err != nil || got != e {
		t.Errorf("%+v, %v", got, err)
	}
}

func TestEntryCountsOnlyUnderItsVersionsAndUntilItExpires(t *testing.T) {
	e := Entry{RefreshAt: 5, ExpiresAt: 9, Value: "value", Snapshot: "sharedkey"}
	stored := e.Seal("k", snapshot)
	for name, c := range map[string]struct {
		key, stored string
		snapshot    invalidate.Snapshot
		now         int64
		want        error
	}{
		"unchanged":              {"k", stored, snapshot, 8, nil},
		"expired":                {"k", stored, snapshot, 9, ErrExpired},
		"missing":                {"k", "", snapshot, 1, ErrMissing},
		"a new key version":      {"k", stored, invalidate.Snapshot{Shared: "shared", Key: "new"}, 1, ErrInvalidated},
		"a new shared version":   {"k", stored, invalidate.Snapshot{Shared: "SHARED", Key: "key"}, 1, ErrInvalidated},
		"no snapshot":            {"k", stored, invalidate.Snapshot{}, 1, ErrInvalidated},
		"under another key":      {"other", stored, snapshot, 1, sealed.ErrCorrupt},
		"cut short":              {"k", stored[:len(stored)-1], snapshot, 1, sealed.ErrCorrupt},
		"the row log has grown":  {"k", stored, invalidate.Snapshot{Shared: "shared", Key: "key", Logged: 7}, 1, nil},
		"a log taken as version": {"k", e.Seal("k", invalidate.Snapshot{Shared: "shared;1:id:7", Key: "key"}), snapshot, 1, ErrInvalidated},
	} {
		if got, err := Open(c.key, c.stored, c.snapshot, c.now); !errors.Is(err, c.want) || err == nil && got != e {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestEntryRemembersTheLengthOfTheRowLog(t *testing.T) {
	stored := Entry{ExpiresAt: 9}.Seal("k", invalidate.Snapshot{Shared: "shared", Key: "key", Logged: 14})
	if e, err := Open("k", stored, snapshot, 1); err != nil || e.Logged != 14 {
		t.Errorf("%+v, %v", e, err)
	}
}

func TestLifetime(t *testing.T) {
	const second = 1000
	plain := Lifetime{TTL: 100 * time.Second, HardTTL: 200 * time.Second, NullTTL: 10 * time.Second}
	stale, endless := plain, plain
	stale.ServesStale = true
	endless.ServesStale, endless.Endless = true, true
	value, null := plain.SetTimes(Entry{}, 0), plain.SetTimes(Entry{Null: true}, 0)
	if value.RefreshAt != 100*second || value.ExpiresAt != 200*second || null.ExpiresAt != 10*second {
		t.Errorf("%+v, %+v", value, null)
	}
	for claim, holds := range map[string]bool{
		"a fresh entry is served":                  plain.Servable(value, 99*second),
		"a stale one is not":                       !plain.Servable(value, 100*second),
		"unless the lifetime says so":              stale.Servable(value, 100*second),
		"an entry is due at its TTL":               !plain.Due(value, false, 99*second) && plain.Due(value, false, 100*second),
		"a hot one a fifth earlier":                !plain.Due(value, true, 79*second) && plain.Due(value, true, 80*second),
		"a hot null marker no earlier":             !plain.Due(null, true, 9*second),
		"an entry is due as soon as it is pinned":  endless.Due(value, false, 0),
		"and then lasts for weeks":                 endless.SetTimes(Entry{}, 0).ExpiresAt == forever.Milliseconds(),
		"a null marker is not endless, even if so": endless.SetTimes(Entry{Null: true}, 0).ExpiresAt == 10*second,
	} {
		if !holds {
			t.Error("not true:", claim)
		}
	}
}

func FuzzOpen(f *testing.F) {
	f.Add(byte(1), Entry{RefreshAt: 5, ExpiresAt: 9, Value: "value"}.Seal("k", snapshot)[5:])
	f.Add(byte(2), Entry{RefreshAt: 5, ExpiresAt: 9, Value: "value", Dependencies: "rows"}.Seal("k", snapshot)[5:])
	f.Fuzz(func(t *testing.T, format byte, body string) {
		stored := sealed.Format(format).Seal("k", append(sealed.Start(0), body...))
		e, err := Open("k", stored, snapshot, 1)
		if err != nil {
			return
		}
		logged := snapshot
		logged.Logged = e.Logged
		if again, err := Open("k", e.Seal("k", logged), snapshot, 1); again != e || err != nil {
			t.Errorf("%+v came back as %+v, %v", e, again, err)
		}
		for _, other := range []invalidate.Snapshot{{}, {Shared: "shared", Key: "ke"}, {Shared: "shared", Key: "key" + e.Value + "x"}, {Shared: "other", Key: "key"}} {
			if _, err := Open("k", stored, other, 1); err == nil {
				t.Errorf("it opens under the snapshot %v", other)
			}
		}
	})
}
