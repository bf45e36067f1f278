package readpath

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

func TestRunningFindsTheInnermostLoadOfItsGoroutine(t *testing.T) {
	outer, inner := &Load{}, &Load{}
	expect := func(where string, want *Load) {
		t.Helper()
		if got := Running(); got != want {
			t.Errorf("%s: got %p, want %p", where, got, want)
		}
	}
	outer.Run(func() {
		expect("in the outer loader", outer)
		inner.Run(func() { expect("in the inner loader", inner) })
		expect("after the inner loader", outer)
		onNewGoroutine(func() { expect("on another goroutine", nil) })
	})
	expect("after both", nil)
}

func TestRunningFindsAHandlersLoadFromItsGoroutines(t *testing.T) {
	load := &Load{Handler: &Handler{}}
	var found *Load
	load.Run(func() {
		load.FollowHandler(t.Context(), func(context.Context) {
			onNewGoroutine(func() { found = Running() })
		})
	})
	if found != load {
		t.Errorf("got %p, want %p", found, load)
	}
}

func onNewGoroutine(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	<-done
}

func TestContextLosesItsLoadWhenThatEnds(t *testing.T) {
	load := &Load{}
	ctx := load.In(t.Context())
	load.Run(func() {
		if LoadOf(ctx) != load {
			t.Error("the running load was not found")
		}
	})
	if LoadOf(ctx) != nil {
		t.Error("the load was found after its end")
	}
}

func TestRunReportsAStatementThatFailedOrHasNotEnded(t *testing.T) {
	for name, c := range map[string]struct {
		end    func(*statementOutcome)
		failed bool
	}{
		"success":       {func(o *statementOutcome) { o.noteReturn(nil) }, false},
		"no such row":   {func(o *statementOutcome) { o.noteReturn(gorm.ErrRecordNotFound) }, false},
		"an error":      {func(o *statementOutcome) { o.noteReturn(errors.New("broken")) }, true},
		"still running": {func(*statementOutcome) {}, true},
	} {
		load := &Load{}
		failed := load.Run(func() {
			outcome := &statementOutcome{}
			load.expect(outcome.err)
			c.end(outcome)
		})
		if failed != c.failed {
			t.Errorf("%s: got %v", name, failed)
		}
	}
}

func TestLoadKeepsTheErrorForAnUndeclaredTable(t *testing.T) {
	load := &Load{Tables: []string{"items"}}
	if err := load.Reads("items"); err != nil {
		t.Fatal(err)
	}
	err := load.Reads("items", "notes")
	if err == nil || !strings.Contains(err.Error(), `"notes"`) {
		t.Fatalf("got %v", err)
	}
	if !errors.Is(load.Err(), err) {
		t.Errorf("Err is %v", load.Err())
	}
}

func TestHandlerIsDeclinedWhereALoaderWouldFail(t *testing.T) {
	load := &Load{Tables: []string{"items"}, Handler: &Handler{}}
	if err := load.Reads("notes"); err != nil {
		t.Error(err)
	}
	load.Decline(readset.Bypassed)
	if got := load.Obstacle(); got != readset.OtherPool || !load.Uncacheable.Load() {
		t.Errorf("got %q, want the first obstacle and an uncacheable load", got)
	}
}

func TestOnlyAHandlersWriteThatCanRunDeclinesItsLoad(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	handler := &Load{Handler: &Handler{}}
	if (*Load)(nil).DeclineWriter(t.Context()) {
		t.Error("declined without a load")
	}
	if new(Load).DeclineWriter(t.Context()) {
		t.Error("a loader was declined")
	}
	if handler.DeclineWriter(ended) {
		t.Error("declined for a write whose context has ended")
	}
	declined := handler.DeclineWriter(t.Context())
	if !declined || handler.Obstacle() != readset.Wrote || !handler.Handler.Wrote.Load() {
		t.Errorf("got %v, %q", declined, handler.Obstacle())
	}
}

func TestTimeFromTheClockIsToldFromAStoredOne(t *testing.T) {
	stored := time.Date(2020, 1, 2, 3, 4, 5, 6000, time.UTC)
	yesterday := time.Now().Add(-24 * time.Hour)
	for name, c := range map[string]struct {
		arg  any
		want bool
	}{
		"derived from now":  {yesterday, true},
		"a pointer to that": {&yesterday, true},
		"with nanoseconds":  {stored.Add(1), true},
		"rounded":           {yesterday.Truncate(time.Minute), false},
		"stored":            {stored, false},
		"a nil pointer":     {(*time.Time)(nil), false},
		"no time":           {7, false},
	} {
		if got := isFromClock(c.arg); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
