package bloom

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// run starts a filter of 100 keys, whose scans the test carries out.
func run(t *testing.T, scan func(f *Filter, page func([]string)) error) (f *Filter) {
	f = New(Config{
		Key: "f", Keys: 100, Rate: 1e-6, Every: time.Hour, Locks: store.None{}, Logger: slog.New(slog.DiscardHandler),
		Ready: func() bool { return true },
		Scan:  func(_ context.Context, page func([]string)) error { return scan(f, page) },
	})
	go f.Run(t.Context())
	synctest.Wait()
	return f
}

func TestKeyAnnouncedDuringTheScanIsKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := run(t, func(f *Filter, page func([]string)) error {
			if f.Absent("unknown") {
				t.Error("an incomplete filter did not say maybe")
			}
			page([]string{"scanned"})
			f.Add([]string{"during"})
			return nil
		})
		f.Add([]string{"after"})
		if f.Absent("scanned") || f.Absent("during") || f.Absent("after") || !f.Absent("unknown") {
			t.Errorf("%+v", f.Stats())
		}
	})
}

func TestScanThatFailsOrMeetsAResetIsDoneAgain(t *testing.T) {
	for name, spoil := range map[string]func(*Filter) error{
		"failure": func(*Filter) error { return errors.New("the database is down") },
		"reset":   func(f *Filter) error { f.Reset(); return nil },
	} {
		synctest.Test(t, func(t *testing.T) {
			f := run(t, func(f *Filter, _ func([]string)) error {
				if f.Stats().Scans == 1 {
					return spoil(f)
				}
				return nil
			})
			if f.Absent("unknown") {
				t.Errorf("%s: the spoiled scan was believed", name)
			}
			time.Sleep(time.Minute)
			if !f.Absent("unknown") || f.Stats().Scans != 2 {
				t.Errorf("%s: %+v", name, f.Stats())
			}
		})
	}
}

func TestFilterGrowsAndKeepsItsSizeThroughAReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := run(t, func(_ *Filter, page func([]string)) error {
			for i := range 1000 {
				page([]string{strconv.Itoa(i)})
			}
			return nil
		})
		small := f.Stats()
		time.Sleep(time.Minute)
		grown := f.Stats()
		f.Reset()
		time.Sleep(time.Minute)
		if after := f.Stats(); grown.Bytes < 10*small.Bytes || after.Bytes != grown.Bytes || after.Scans != 3 {
			t.Errorf("%+v, then %+v, then %+v", small, grown, after)
		}
	})
}

func TestRegistrySharesFiltersByKeyAndFindsThemByName(t *testing.T) {
	var r Registry
	first, _ := r.Add(Config{Name: "items:id", Key: "a"})
	again, isNew := r.Add(Config{Name: "items:id", Key: "a"})
	r.Add(Config{Name: "items:sku", Key: "b"})
	count := func(name invalidate.FilterName) (n int) {
		r.each(name, func(*Filter) { n++ })
		return n
	}
	if again != first || isNew || count("items:id") != 1 || count("") != 2 {
		t.Errorf("new: %v; %d with the name, %d in all", isNew, count("items:id"), count(""))
	}
}
