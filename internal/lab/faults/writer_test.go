package faults

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// writer is a process that opens the cache and commits one transaction.
type writer struct {
	DSN, Redis string
	Lookups    bool  // it is an instance like the others, and not a job
	CutOff     bool  // it has lost Redis
	Row        int64 // it updates this row, deletes the next and inserts one; 0 to write nothing
	// It sends itself Signal before the step with this number: a statement, or a call to Redis.
	Signal      syscall.Signal
	Step        int64
	AfterCommit bool // or right after the commit
	Close       bool
}

// rowsWritten is the number of existing rows that a writer changes: it updates one and deletes one.
const rowsWritten = 2

func (w writer) start(t *testing.T, f *cachetest.Fleet) (process *os.Process, wait func() (killed bool)) {
	w.DSN, w.Redis = f.Connect().(*sqlite.Dialector).DSN, f.Redis.Options().Addr
	cmd, output := exec.Command(os.Args[0], "-test.run", "TestWriterProcess"), &strings.Builder{}
	cmd.Env = append(os.Environ(), "TMPDIR="+t.TempDir(), "WRITER="+string(cachetest.Must(json.Marshal(w))))
	cmd.Stdout, cmd.Stderr = output, output
	cachetest.Check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Process.Kill() }) // it has usually ended
	return cmd.Process, func() bool {
		err := cmd.Wait()
		if err != nil && !strings.Contains(err.Error(), "killed") {
			t.Fatalf("the writer ended with %v: %s", err, output)
		}
		return err != nil
	}
}

func (w writer) run(t *testing.T, f *cachetest.Fleet) (killed bool) {
	_, wait := w.start(t, f)
	return wait()
}

// TestWriterProcess is the writer's main function.
func TestWriterProcess(t *testing.T) {
	var w writer
	if err := json.NewDecoder(strings.NewReader(os.Getenv("WRITER"))).Decode(&w); errors.Is(err, io.EOF) {
		return
	}
	var left atomic.Int64
	signal := func() {
		cachetest.Check(t, syscall.Kill(os.Getpid(), w.Signal))
		time.Sleep(budget / 2) // until it has taken effect
	}
	step := func() {
		if left.Add(-1) == 0 {
			signal()
		}
	}
	rdb := redis.NewClient(&redis.Options{Addr: w.Redis})
	if !w.CutOff { // its tries to reconnect would upset the count
		rdb.AddHook(onCommand(func(cmds ...redis.Cmder) {
			if cmds[0].Name() != "xread" { // following the feed is no step of a commit
				step()
			}
		}))
	}
	pool := &cachetest.HookedPool{
		Statement:    func(string) { step() },
		BeforeCommit: func(*sql.Tx) { step() },
		AfterCommit:  step,
	}
	if w.AfterCommit {
		pool.AfterCommit = signal
	}
	db := cachetest.OverSQLite(t, testutil.Connect(t, sqlite.Open(w.DSN), gorm.Config{}), pool)
	if w.Lookups {
		cachetest.NewInstance(t, db, rdb, cacheaside.Options{})
	} else {
		cachetest.Open(t, db, rdb, cacheaside.Options{})
	}
	if w.CutOff {
		rdb.Close()
	}
	left.Store(w.Step)
	if w.Row != 0 {
		cachetest.Check(t, db.Transaction(func(tx *gorm.DB) error {
			added := &cachetest.Item{ID: w.newID(), SKU: cachetest.SKU(w.newID()), Category: fmt.Sprint("new", w.Row)}
			return errors.Join(
				tx.Model(&cachetest.Item{ID: w.Row}).Update("stock", -w.Row).Error,
				tx.Delete(&cachetest.Item{}, w.Row+1).Error,
				tx.Create(added).Error,
			)
		}))
	}
	if !w.Close {
		syscall.Exit(0)
	}
}

func (w writer) newID() int64 { return 500_000 + w.Row }

// keysOf lists the keys that writers of rows up to last may delete or insert.
func keysOf(last int64) (keys cachetest.Keys) {
	for row := range last + 2 {
		for _, id := range []int64{row, writer{Row: row}.newID()} {
			keys.IDs = append(keys.IDs, id)
			keys.SKUs = append(keys.SKUs, cachetest.SKU(id))
		}
		keys.Categories = append(keys.Categories, fmt.Sprint("new", row))
	}
	return keys
}

// TestWritersKilledAtEveryStep kills a writer before each step of a transaction in turn, until one gets through.
// After each kill it runs a history, and compares every key of every lookup with the database.
func TestWritersKilledAtEveryStep(t *testing.T) {
	t.Parallel()
	const rows = 100
	for _, c := range []struct{ journal, cutOff bool }{{true, false}, {true, true}, {false, false}, {false, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			t.Parallel()
			f, keys := newWarmFleet(t, rows, c.journal), keysOf(rows)
			history := cachetest.NewHistory()
			compare := func() error {
				until := history.Ops.Load() + 100
				history.Run(f.Instances, 1, func() bool { return history.Ops.Load() < until })
				return f.Compare(keys)
			}
			cachetest.Check(t, compare())
			w := writer{CutOff: c.cutOff, Row: 10, Signal: syscall.SIGKILL, Step: 1}
			for ; w.run(t, f.Fleet); w.Step, w.Row = w.Step+1, w.Row+rowsWritten {
				if c.cutOff {
					testutil.Eventually(t, "the write is heard of", func() bool { return f.Compare(keys) == nil })
				}
				cachetest.Check(t, compare())
			}
			t.Logf("killed at %d steps", w.Step-1)
			if w.Step < 6 {
				t.Error("the steps were not counted")
			}
			// Still right while the others replay the records, and when the intents have expired.
			if c.cutOff {
				f.settle()
			}
			testutil.Eventually(t, "the intents expire", func() bool {
				cachetest.Check(t, compare())
				return f.isSettled()
			})
			cachetest.Check(t, compare())
			history.Verify(t)
		})
	}
}
