package monitor_test

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

// world is a SQLite database with the tables items and notes, and the store that its instances share.
type world struct {
	t       *testing.T
	connect func() gorm.Dialector
	store   *memoryStore
	outside *sql.DB // another program's pool
}

// inWorld runs a test on a simulated clock.
func inWorld(t *testing.T, test func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, connect: testutil.SQLite(t), store: &memoryStore{values: map[string]string{}}}
		w.outside = w.openPool()
		w.exec(w.outside, "CREATE TABLE items (id integer PRIMARY KEY); CREATE TABLE notes (id integer PRIMARY KEY)")
		test(t, w)
	})
}

func (w *world) openPool() *sql.DB {
	db, err := testutil.Connect(w.t, w.connect(), gorm.Config{}).DB()
	if err != nil {
		w.t.Fatal(err)
	}
	return db
}

func (w *world) exec(db *sql.DB, statement string) {
	w.t.Helper()
	if _, err := db.ExecContext(w.t.Context(), statement); err != nil {
		w.t.Fatal(err)
	}
}

// instance is a Monitor with a pool of its own.
type instance struct {
	*monitor.Monitor
	t     *testing.T
	db    *sql.DB
	tasks *background.Group
	log   testutil.Log

	mu          sync.Mutex // guards invalidated
	invalidated []string
}

func (w *world) start() *instance { return w.startOn(w.openPool()) }

func (w *world) startOn(db *sql.DB) *instance {
	in := &instance{t: w.t, db: db, tasks: background.NewGroup()}
	w.t.Cleanup(in.stop)
	in.Monitor = monitor.Start(monitor.Config{
		Dialect: sqlscan.SQLite, Store: w.store, Key: "schema", Flushes: w.store.flushCount,
		Invalidate: in.invalidate, Tasks: in.tasks, Logger: in.log.Logger(),
	}, db, db)
	return in
}

// startQuietly starts an instance, and forgets what it has invalidated at its start.
func (w *world) startQuietly() *instance {
	in := w.start()
	in.takeInvalidated()
	return in
}

func (in *instance) stop() {
	in.tasks.Stop()
	in.tasks.Wait()
}

func (in *instance) invalidate(tables []string, _ bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.invalidated = append(in.invalidated, tables...)
}

func (in *instance) takeInvalidated() []string {
	in.mu.Lock()
	defer in.mu.Unlock()
	tables := slices.Compact(slices.Sorted(slices.Values(in.invalidated)))
	in.invalidated = nil
	return tables
}

// wantInvalidated checks which tables the instance has invalidated since the last call.
func (in *instance) wantInvalidated(want ...string) {
	in.t.Helper()
	if got := in.takeInvalidated(); !slices.Equal(got, want) {
		in.t.Errorf("invalidated %q, want %q", got, want)
	}
}

func (in *instance) wantObstacle(ctx context.Context, want readset.Obstacle) {
	in.t.Helper()
	if got := in.Obstacle(ctx, func(any) bool { return false }); got != want {
		in.t.Errorf("the obstacle is %q, want %q", got, want)
	}
}

func (in *instance) knows(table string) bool { return len(in.Main.Last().Named(table)) > 0 }

// waitForChecks lets the time of some background checks pass.
func waitForChecks(count int) {
	time.Sleep(time.Duration(count) * time.Second)
	synctest.Wait()
}

// memoryStore is a store that can fail, and lose its data.
type memoryStore struct {
	store.None

	mu      sync.Mutex // guards the fields below
	values  map[string]string
	down    bool
	flushes uint32
}

func (s *memoryStore) Read(keys, values []string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down {
		return errors.New("the store is down")
	}
	for i, key := range keys {
		values[i] = s.values[key]
	}
	return nil
}

func (s *memoryStore) Write(items ...store.Item) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, item := range items {
		s.values[item.Key] = item.Value
	}
	return nil
}

func (s *memoryStore) setDown(down bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.down = down
}

func (s *memoryStore) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.values)
	s.flushes++
}

func (s *memoryStore) flushCount() uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.flushes
}

// addIndex changes the shape of items alone. On SQLite an ALTER would change that of every table.
const addIndex = "CREATE INDEX by_id ON items (id)"

func TestStartReadsTheSchema(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		if !in.knows("items") || !in.Settled() || !in.Uniform() {
			t.Errorf("knows items: %v, settled: %v, uniform: %v", in.knows("items"), in.Settled(), in.Uniform())
		}
		in.wantObstacle(t.Context(), "")
	})
}

func TestAnotherProgramsMigrationInvalidatesOnlyItsTable(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		in := w.startQuietly()
		waitForChecks(1)
		in.wantInvalidated()

		w.exec(w.outside, addIndex)
		waitForChecks(1)
		in.wantInvalidated("items")
	})
}

func TestOwnMigrationOutdatesTheSchemaUntilACheck(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.startQuietly()
		w.exec(in.db, addIndex)
		in.Main.Altered([]string{"items"}, false)

		in.Main.Check(t.Context(), monitor.Never)
		if in.Main.Current() != nil {
			t.Error("the schema is current, though no check was allowed")
		}
		in.Main.Check(t.Context(), monitor.Wait)
		if in.Main.Current() == nil {
			t.Error("the schema is out of date after a check")
		}
		in.wantInvalidated("items")
	})
}

func TestFirstUseOfANameChecksTheSchema(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		in.Main.Prepare(t.Context(), monitor.Use{Names: []string{"items"}})
		w.exec(w.outside, "CREATE TABLE tags (id int)")

		in.Main.Prepare(t.Context(), monitor.Use{Names: []string{"items"}})
		if in.knows("tags") {
			t.Error("the second use of a name has checked the schema")
		}
		in.Main.Prepare(t.Context(), monitor.Use{Names: []string{"tags"}})
		if !in.knows("tags") {
			t.Error("the first use of a name has not checked the schema")
		}
	})
}

func TestSelectOfANewColumnIsUnderstoodAtOnce(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		refusal := func(query string) readset.Obstacle {
			return in.Main.Understand(t.Context(), readset.Statement{SQL: query}, monitor.Wait).Refusal.Obstacle
		}
		if got := refusal("SELECT colour FROM items"); got != readset.NotUnderstood {
			t.Errorf("a missing column: got %q", got)
		}
		w.exec(w.outside, "ALTER TABLE items ADD price int")
		if got := refusal("SELECT price FROM items"); got != "" {
			t.Errorf("a new column: got %q", got)
		}
	})
}

func TestNewTriggerInvalidatesWhatEarlierWritesMayHaveReached(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		writer, bystander := w.startQuietly(), w.startQuietly()
		writer.Main.Prepare(t.Context(), monitor.Use{Names: []string{"items"}, Writes: true})

		w.exec(w.outside, "CREATE TRIGGER tidy AFTER DELETE ON items BEGIN DELETE FROM notes; END")
		waitForChecks(1)
		if got := writer.takeInvalidated(); !slices.Contains(got, "notes") {
			t.Errorf("the writer has invalidated only %q", got)
		}
		bystander.wantInvalidated()
	})
}

func TestIdleInstanceChecksOnlyAtItsNextRead(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.startQuietly()
		waitForChecks(10)
		w.exec(w.outside, addIndex)
		waitForChecks(10)
		in.wantInvalidated()

		in.wantObstacle(t.Context(), "")
		in.wantInvalidated("items")
	})
}

func TestPauseHoldsBackgroundChecksUntilResume(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		in := w.startQuietly()
		in.Pause()
		w.exec(w.outside, addIndex)
		waitForChecks(2)
		in.wantInvalidated()

		in.Resume()
		waitForChecks(1)
		in.wantInvalidated("items")
	})
}

func TestStartInvalidatesWhatDiffersFromTheRecord(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.start().wantInvalidated("items", "notes") // there is no record yet
		w.start().wantInvalidated()

		w.exec(w.outside, addIndex)
		w.start().wantInvalidated("items")
		w.start().wantInvalidated()
	})
}

func TestRecordedChangeIsInvalidatedAgainOnlyByThoseWhoUsedTheTable(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		first, user, bystander := w.startQuietly(), w.startQuietly(), w.startQuietly()
		user.Main.Prepare(t.Context(), monitor.Use{Names: []string{"items"}})

		w.exec(w.outside, addIndex)
		for _, in := range []*instance{first, user, bystander} {
			in.Main.Check(t.Context(), monitor.Wait)
		}
		first.wantInvalidated("items")
		user.wantInvalidated("items")
		bystander.wantInvalidated()

		// The migration may have gone on to fill the table in.
		w.start().wantInvalidated("items")
	})
}

func TestInstanceIsUnsettledUntilItHasReadTheRecord(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.store.setDown(true)
		in := w.start()
		waitForChecks(1)
		if in.Settled() {
			t.Error("settled without the record")
		}
		w.store.setDown(false)
		waitForChecks(1)
		if !in.Settled() {
			t.Error("unsettled after the store has come back")
		}
		in.wantInvalidated("items", "notes")
	})
}

func TestLostRecordIsPutBack(t *testing.T) {
	inWorld(t, func(_ *testing.T, w *world) {
		w.start()
		w.store.flush()
		waitForChecks(1)
		w.start().wantInvalidated()
	})
}

const (
	changeSetting  = "PRAGMA case_sensitive_like = true"
	restoreSetting = "PRAGMA case_sensitive_like = false"
)

func TestInstancesShareAKeyspaceOnlyIfTheirSessionsAreEqual(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		changed := w.openPool()
		w.exec(changed, changeSetting)
		first, alike, unlike := w.start().Main, w.start().Main, w.startOn(changed).Main
		if first.Keyspace() != alike.Keyspace() || first.Keyspace() == unlike.Keyspace() {
			t.Errorf("the keyspaces are %q, %q and %q", first.Keyspace(), alike.Keyspace(), unlike.Keyspace())
		}
		if first.Identity() == "" || first.Identity() != unlike.Identity() {
			t.Errorf("the identities are %q and %q", first.Identity(), unlike.Identity())
		}
	})
}

func TestChangedSettingStopsCachingUntilItIsRestored(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		before, _ := in.Main.Epoch()
		end := in.Main.Configuring([]string{"case_sensitive_like"}, nil)
		w.exec(in.db, changeSetting)
		end()
		waitForChecks(2)
		in.wantObstacle(t.Context(), readset.SessionChanged)

		w.exec(in.db, restoreSetting)
		waitForChecks(2)
		in.wantObstacle(t.Context(), "")
		if after, ok := in.Main.Epoch(); !ok || after == before {
			t.Errorf("the epoch has gone from %d to %d, ok: %v", before, after, ok)
		}
	})
}

func TestOnlyWhatCanChangeAnAnswerStopsCaching(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		in.Main.Configuring([]string{"busy_timeout"}, []string{"scratch"})()
		in.wantObstacle(t.Context(), "")

		in.Main.Configuring(nil, []string{"items"})() // a temporary table that hides a real one
		in.wantObstacle(t.Context(), readset.SessionChanged)
	})
}

func TestSettingChangedUnseenInvalidatesEverything(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.startQuietly()
		w.exec(in.db, changeSetting)
		waitForChecks(1)
		if got := in.takeInvalidated(); !slices.Contains(got, fleet.AnyTable) {
			t.Errorf("invalidated only %q", got)
		}
		in.wantObstacle(t.Context(), readset.SessionChanged)
	})
}

func TestWriteToATemporaryTableWithATriggerIsUnread(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		for _, step := range []struct {
			sql    string
			unread bool
		}{
			{"CREATE TEMP TABLE scratch (id int)", false},
			{"INSERT INTO scratch (id) VALUES (1)", false},
			{"CREATE TRIGGER pass AFTER INSERT ON scratch BEGIN SELECT 1; END", false},
			{"INSERT INTO scratch (id) VALUES (2)", true},
			{"INSERT INTO items (id) VALUES (2)", false},
		} {
			_, unread := in.Main.FollowTemporaries(sqlscan.Writes(step.sql, nil, sqlscan.SQLite))
			if unread != step.unread {
				t.Errorf("%s: unread is %v", step.sql, unread)
			}
		}
	})
}

func TestOnlyAPoolOutsideTheHandleEndsUniformity(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		isOwn, isNotOwn := func() bool { return true }, func() bool { return false }
		if in.Of(nil, isNotOwn) != in.Main || in.Of(in.db, isNotOwn) != in.Main {
			t.Error("the main pool has a second Database")
		}
		in.Of(w.openPool(), isOwn)
		if !in.Uniform() {
			t.Error("not uniform with a second pool of the handle's")
		}
		in.Of(w.outside, isNotOwn)
		if in.Uniform() {
			t.Error("uniform with a pool from elsewhere")
		}
	})
}

func TestClosedPoolEndsCachingAndIsLoggedOnce(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		in := w.start()
		if in.Closed() {
			t.Error("closed at the start")
		}
		if err := in.db.Close(); err != nil {
			t.Fatal(err)
		}
		waitForChecks(1)
		in.wantObstacle(t.Context(), readset.PoolClosed)
		if !in.Closed() || in.log.Count("pool has been closed") != 1 {
			t.Errorf("closed: %v; logged %q", in.Closed(), &in.log)
		}
	})
}
