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
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	roundTrip = 10 * time.Millisecond
	lease     = 3 * time.Millisecond
)

var needs = []depend.Need{
	{Role: depend.GiveKeys, Table: "items", Column: "id", Integer: true},
	{Role: depend.AnnounceKeys, Table: "items", Column: "id", Integer: true},
}

// describe names a report's whole tables, its rows 7 and 8, and its keys.
func describe(r Report) string {
	var words []string
	for _, c := range r.Changes {
		if c.Whole {
			words = append(words, c.Table)
		}
		for _, id := range []string{"7", "8"} {
			if slices.Contains(c.Rows, depend.Where("items", "id", id)) {
				words = append(words, id)
			}
		}
	}
	for _, added := range r.Keys {
		if added.Unknown {
			words = append(words, "+?")
		}
		for _, id := range []string{"7", "8"} {
			if slices.Contains(added.Keys, colkey.FilterKey(id)) {
				words = append(words, "+"+id)
			}
		}
	}
	slices.Sort(words)
	return strings.Join(words, ",")
}

// world is an Invalidator, and its Channel and Member.
type world struct {
	*Invalidator
	t *testing.T

	mu               sync.Mutex // guards the fields below
	down, unrecorded bool
	calls            []string
	open             map[string]bool
	journaled        int
}

func (w *world) Current() bool { return true }
func (*world) Wake()           {}
func (*world) EndsLater() bool { return true }
func (*world) NewName() string { return keytext.Random() }

func (w *world) call(what string, apply func()) (Receipt, error) {
	time.Sleep(roundTrip)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.down {
		return Receipt{}, errors.New("down")
	}
	apply()
	w.calls = append(w.calls, strings.TrimSpace(what))
	return Receipt{Recorded: !w.unrecorded, LeasesEndAt: time.Now().Add(lease)}, nil
}

func (w *world) Begin(_ Route, name string, r Report) (Receipt, error) {
	return w.call("begin "+describe(r), func() { w.open[name] = true })
}

func (w *world) End(_ Route, committed Report, names []string) (Receipt, error) {
	return w.call("end "+describe(committed), func() {
		for _, name := range names {
			delete(w.open, name)
		}
	})
}

func (w *world) setDown(down bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.down = down
}

func inWorld(t *testing.T, test func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, open: map[string]bool{}}
		w.Invalidator = New(Config{
			Channel: w, Needs: fleet.NewNeeds(0), Member: w, Finishing: background.NewGroup(),
			Journal: func(*ChangeSet) { w.journaled++ },
		})
		w.cfg.Needs.Require(needs)
		test(t, w)
	})
}

func (w *world) insertOf(ids ...string) *ChangeSet {
	set := w.NewChangeSet()
	table := set.Catalog().Table("items")
	set.Wrote("items")
	set.Added(Write{Table: table}, table.Columns[0], ids...)
	return set
}

func (w *world) waits(what string, want time.Duration, work func()) {
	w.t.Helper()
	began := time.Now()
	work()
	if got := time.Since(began); got != want {
		w.t.Errorf("%s took %v, want %v", what, got, want)
	}
}

func (w *world) finish(in *Intent, wait time.Duration) {
	w.t.Helper()
	w.waits("Finish", wait, func() {
		if err := in.Finish(); err != nil {
			w.t.Error(err)
		}
	})
}

// expect compares all the calls, once nothing is left to send.
func (w *world) expect(calls string) {
	w.t.Helper()
	time.Sleep(10 * roundTrip)
	w.mu.Lock()
	defer w.mu.Unlock()
	if got := strings.Join(w.calls, "; "); got != calls || len(w.open) > 0 || !w.Idle() {
		w.t.Errorf("got %q, want %q; open: %v", got, calls, w.open)
	}
}

func TestWriteWaitsForItsBeginAndTheLeaseButNotForItsEnd(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		in := w.NewIntent()
		w.waits("Prepare", roundTrip, func() { in.Prepare(w.insertOf("7"), Tracked) })
		time.Sleep(lease / 3) // the commit
		w.finish(in, 2*lease/3)
		w.expect("begin +7,7; end +7,7")
	})
}

func TestCommitThatCannotBeSeenWaitsOutTheLeaseFirst(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		in := w.NewIntent()
		w.waits("Prepare", roundTrip+lease, func() { in.Prepare(w.insertOf("7"), Untracked) })
		w.finish(in, 0)
		w.expect("begin +7,7; end +7,7")
	})
}

func TestOnlyTheFirstStatementWaitsForItsAnnouncement(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		in := w.NewIntent()
		w.waits("the first", roundTrip, func() { in.Expect(w.NewChangeSet(), w.insertOf("7")) })
		w.waits("the second", 0, func() { in.Expect(w.insertOf("7"), w.insertOf("8")) })
		time.Sleep(roundTrip / 2)
		w.waits("Prepare", roundTrip/2, func() { in.Prepare(w.insertOf("7", "8"), Tracked) })
		w.finish(in, lease)
		w.expect("begin +7,7; begin +8,8; end +7,+8,7,8")
	})
}

func TestWhatWasAnnouncedAndHasNotChangedIsTakenBack(t *testing.T) {
	for name, c := range map[string]struct {
		then  func(*world, *Intent)
		calls string
	}{
		"a rollback": {func(_ *world, in *Intent) { in.Cancel() }, "begin +7,7; end"},
		"a rollback during an announcement": {func(w *world, in *Intent) {
			in.Expect(w.insertOf("7"), w.insertOf("8"))
			time.Sleep(roundTrip / 2)
			in.Cancel()
		}, "begin +7,7; begin +8,8; end; end"},
		"a statement that has matched no row": {func(w *world, in *Intent) {
			in.Prepare(w.NewChangeSet(), Tracked)
			w.finish(in, lease)
		}, "begin +7,7; end"},
		"a long transaction": {func(w *world, in *Intent) {
			time.Sleep(2 * earlyLife)
			in.Prepare(w.insertOf("7"), Tracked)
			w.finish(in, lease)
		}, "begin +7,7; end; begin +7,7; end +7,7"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(_ *testing.T, w *world) {
				in := w.NewIntent()
				in.Expect(w.NewChangeSet(), w.insertOf("7"))
				c.then(w, in)
				w.expect(c.calls)
			})
		})
	}
}

func TestFinishWaitsForItsEndUnlessTheIntentIsSureToStand(t *testing.T) {
	for name, c := range map[string]struct {
		unrecorded bool
		commit     time.Duration
	}{"Redis has lost the writer": {true, 0}, "a slow commit": {false, fleet.Timeout / 2}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(_ *testing.T, w *world) {
				w.unrecorded = c.unrecorded
				in := w.NewIntent()
				in.Prepare(w.insertOf("7"), Tracked)
				time.Sleep(c.commit)
				w.finish(in, roundTrip+lease)
			})
		})
	}
}

func TestOpenIntentGrowsWithTheCatalog(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		in, set := w.NewIntent(), w.NewChangeSet()
		set.Wrote("notes")
		in.Prepare(set, Tracked)
		w.waits("a new need", roundTrip+lease, func() { w.cfg.Needs.Require([]depend.Need{{Table: "notes"}}) })
		w.finish(in, 0)
		w.expect("begin notes; end notes")
	})
}

func TestEndThatFailsIsSentLaterWithItsChange(t *testing.T) {
	for name, journaled := range map[string]int{"after the intent": 0, "before it": 1} {
		inWorld(t, func(t *testing.T, w *world) {
			in := w.NewIntent()
			w.setDown(journaled == 1)
			in.Prepare(w.insertOf("7"), Tracked)
			w.setDown(true)
			failed := in.Finish() != nil
			time.Sleep(2 * roundTrip)
			if failed != (journaled == 1) || w.journaled != journaled || w.Retry() == nil || !w.Pending() {
				t.Errorf("an outage %s was forgotten", name)
			}
			w.setDown(false)
			w.calls = nil
			if err := w.Retry(); err != nil {
				t.Error(err)
			}
			w.expect("end +7,7")
		})
	}
}

func TestFinishOvertakesARenewalAndLeavesNoIntent(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.NewIntent()
		in.Prepare(w.insertOf("7"), Tracked)
		renewed := make(chan error, 1)
		go func() { renewed <- in.Renew() }()
		time.Sleep(roundTrip / 2)
		w.finish(in, roundTrip+lease)
		if err := <-renewed; err != nil {
			t.Error(err)
		}
		w.expect("begin +7,7; begin +7,7; end +7,7; end")
	})
}

func TestCommitDoesNotWaitForARenewal(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.NewIntent()
		in.Expect(w.NewChangeSet(), w.insertOf("7"))
		go func() { _ = in.Renew() }() // the channel is up
		time.Sleep(roundTrip / 2)
		w.waits("Prepare", 0, func() { in.Prepare(w.insertOf("7"), Tracked) })
		if in.Recorded() {
			t.Error("it counts on that renewal")
		}
		w.finish(in, roundTrip+lease)
		w.expect("begin +7,7; begin +7,7; end +7,7; end")
	})
}

func numbers(from, count int) (texts []string) {
	for n := range count {
		texts = append(texts, strconv.Itoa(from+n))
	}
	return texts
}

func TestAnnouncementsThatAddUpToAWholeTableSayThat(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in, all := w.NewIntent(), w.NewChangeSet()
		statements := [][]string{numbers(100_000, 20_000), numbers(200_000, 20_000), numbers(300_000, 20_000), {"7"}}
		for _, ids := range statements {
			in.Expect(all, w.insertOf(ids...))
			all.Merge(w.insertOf(ids...))
			time.Sleep(2 * roundTrip)
		}
		in.Prepare(all, Tracked)
		if last := w.calls[len(w.calls)-1]; !strings.HasSuffix(last, "items") {
			t.Errorf("the last call was %.50s", last)
		}
		w.finish(in, 0)
		time.Sleep(2 * roundTrip)
	})
}

func TestTooManyRowsAndKeysAreStoredAsTheirTable(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		if got := describe(Decode(w.insertOf(numbers(0, maxStored)...).Encode()).Report()); got != "+?,items" {
			t.Errorf("%.100s", got)
		}
	})
}

func TestStoredChangeSetCoversWhatItsWriterDidNotKnowOf(t *testing.T) {
	const needsOf2 = `[{"role":3,"table":"items","column":"id"},{"role":4,"table":"items","column":"id"}]`
	for name, c := range map[string]struct{ stored, want string }{
		"format 2": {
			fmt.Sprintf(`{"format":2,"changes":[{"table":"items","aspects":[1],"rows":[%d]}],`+
				`"keys":[{"filter":"items:id","keys":[%q]}],"written":{"items":null},"needs":%s}`,
				depend.Where("items", "id", "7"), colkey.FilterKey("7"), needsOf2),
			"+7,7",
		},
		"format 1": {
			`{"format":1,"scopes":{"items:id":{"changed":["7"],"added":["7"]}},"written":{"items":null},"catalog":[` +
				`{"table":"items","queried":true},{"table":"items","column":"id","keyed":true,"filtered":true}]}`,
			"+?,items",
		},
		"an update, with no catalog": {`{"format":1,"written":{"items":["stock"]}}`, "items"},
		"another table":              {`{"format":1,"written":{"notes":null}}`, ""},
		"a later format":             {`{"format":3}`, "+?,items"},
	} {
		var set ChangeSet
		set.Absorb(Decode(Decode(c.stored).Encode()), new(fleet.Catalog).With(needs...))
		if got := describe(set.Report()); got != c.want {
			t.Errorf("%s: %q", name, got)
		}
	}
}
