package journal

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	// gateWait is the longest that a transaction waits to begin.
	gateWait = time.Second
	// lockWait is the longest that the journal waits on SQLite, for transactions to end or for a lock.
	lockWait = 50 * time.Millisecond
)

// A gate keeps some of the journal's work out of the program's transactions. It is
// a readers-writer lock on which neither side waits for long.
type gate struct {
	open atomic.Int64 // the transactions, those that wait to begin included
	work atomic.Pointer[work]
}

// work is one call of gate.between.
type work struct {
	done    chan struct{} // closed when the call returns
	waiting atomic.Int64  // the transactions that wait for done
}

// enter counts a transaction that is about to begin, after waiting up to gateWait for any work in progress. The
// caller calls leave when the transaction has ended.
func (g *gate) enter() (leave func()) {
	g.open.Add(1)
	if w := g.work.Load(); w != nil {
		w.waiting.Add(1)
		defer w.waiting.Add(-1)
		select {
		case <-w.done:
		case <-time.After(gateWait):
		}
	}
	return sync.OnceFunc(func() { g.open.Add(-1) })
}

// between holds new transactions back, and calls run if the open ones end within wait. It gives up at once if other
// work is in progress.
func (g *gate) between(wait time.Duration, run func()) (ran bool) {
	w := &work{done: make(chan struct{})}
	if !g.work.CompareAndSwap(nil, w) {
		return false
	}
	defer close(w.done)
	defer g.work.Store(nil)
	for deadline := time.Now().Add(wait); w.waiting.Load() < g.open.Load(); time.Sleep(time.Millisecond) {
		if !time.Now().Before(deadline) {
			return false
		}
	}
	run()
	return true
}

// Begin must be called before one of the program's transactions begins, and end when that has ended. On SQLite the
// journal does not write in between, since a transaction that has read would then fail at its first write.
func (j *Journal) Begin(ctx context.Context) (end func()) {
	if j.dialect != sqlscan.SQLite {
		return func() {}
	}
	leave := j.writeGate.enter()
	stop := context.AfterFunc(ctx, leave) // the end of ctx rolls the transaction back
	return func() { stop(); leave() }
}

// Pause keeps the reader off the pool until Resume. A program that has sent its own BEGIN
// on the pool counts on getting the same connection for each statement.
func (j *Journal) Pause() {
	leave := j.poolGate.enter()
	if !j.resume.CompareAndSwap(nil, &leave) {
		leave()
	}
}

// Resume undoes Pause, if that was called.
func (j *Journal) Resume() {
	if leave := j.resume.Swap(nil); leave != nil {
		(*leave)()
	}
}

// exec runs one of the journal's writes, and returns the number of rows changed. On SQLite it waits only briefly
// for the lock, since outside WAL mode a write that waits for a long read keeps every new read out meanwhile.
func (j *Journal) exec(ctx context.Context, statement string) (changed int64, err error) {
	conn, err := j.db.Conn(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	if j.dialect == sqlscan.SQLite {
		ctx = context.WithoutCancel(ctx) // the timeout must be put back
		var usual int64
		if err := conn.QueryRowContext(ctx, "PRAGMA busy_timeout").Scan(&usual); err != nil {
			return 0, err
		}
		setTimeout := func(milliseconds int64) {
			_, _ = conn.ExecContext(ctx, fmt.Sprint("PRAGMA busy_timeout = ", milliseconds)) // it takes no lock
		}
		setTimeout(lockWait.Milliseconds())
		defer setTimeout(usual)
	}
	result, err := conn.ExecContext(ctx, statement)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}
