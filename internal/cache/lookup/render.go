package lookup

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// A page's load has a goroutine of its own, as every load has, but does not run the handler there. It hands the
// handler to the request that has started the load, and that is waiting for it anyway. So a panic reaches that
// request's own middlewares, and a stream can go on after the load has given up. The handler runs in the background
// only if the request has left, as after a stale hit.

// Visit is one request, and its context.
type Visit[V any] interface {
	context.Context
	// Render returns the function that runs the handler. That function has its own copy of what it needs from the
	// request, so it can run in the background. It may be called more than once.
	Render() func(*Run) Rendered[V]
}

// Rendered is what a handler has made.
type Rendered[V any] struct {
	Value    V
	NotFound bool // the response says "not found", and is cached as a null marker
	// Obstacle is "" unless the response is for the handler's own caller alone.
	Obstacle readset.Obstacle
}

// waiter is a request while it waits for loads.
type waiter struct {
	work chan func()   // a load sends the handler here, for the request to run
	left chan struct{} // closed when the request stops waiting
}

func newWaiter() *waiter { return &waiter{make(chan func()), make(chan struct{})} }

// workChannel returns the channel for load.Flight.Wait, or nil if w is nil, as it is for any caller but a page's.
func (w *waiter) workChannel() <-chan func() {
	if w == nil {
		return nil
	}
	return w.work
}

// pageTask is all that a page's load knows of the request that has started it.
type pageTask[V any] struct {
	env       *Env
	notePanic func(cause any)
	who       caller
	deadline  time.Time // of the request; zero if it has none
	render    func(*Run) Rendered[V]
	// dry is true in a dry run, where the load itself is on the request's goroutine. The load would recover a panic
	// and hide it from the request, so the panic is saved in panicked, for countDry to raise again.
	dry      bool
	panicked any
}

func (rd *reader[V, K]) newPageTask(visit Visit[V], who caller) *pageTask[V] {
	deadline, _ := visit.Deadline()
	return &pageTask[V]{
		env: rd.env, notePanic: rd.loader.NotePanic, who: who, deadline: deadline, render: visit.Render(),
	}
}

// withPageTask returns the values for the context of a page's load: the caller's, and a new pageTask.
func (rd *reader[V, K]) withPageTask(ctx context.Context, who caller) []contextValue {
	visit, _ := ctx.(Visit[V])
	return append(slices.Clip(who.values), contextValue{pageTaskKey, rd.newPageTask(visit, who)})
}

// render is the Source.Query of pages. It has the handler run by the waiting request, or else in the background,
// and waits until the handler returns, the Run ends the load early, or the cache is closed.
func render[V any](tx *gorm.DB, _ []pageKey) []Loaded[V] {
	ctx := tx.Statement.Context
	t, _ := ctx.Value(pageTaskKey).(*pageTask[V])
	env := t.env
	ended := make(chan Rendered[V], 1)
	run := &Run{Dry: t.dry, MaxBytes: env.Loads.MaxValueBytes, Load: readpath.LoadOf(ctx), values: t.who.values}
	run.released = make(chan struct{})
	attended := func() { t.run(ctx, run, true, ended) }
	inBackground := func() { t.run(ctx, run, false, ended) }
	if waiter := t.who.waiter; t.dry {
		attended()
	} else if waiter == nil {
		go inBackground()
	} else {
		select {
		case waiter.work <- attended:
		case <-waiter.left:
			go inBackground()
		}
	}

	var made Rendered[V]
	select {
	case made = <-ended:
	case <-run.released:
	case <-env.Coordinator.Tasks.Context().Done():
		run.endLoad(readset.Off)
	}
	if obstacle := run.obstacle.Load(); obstacle != nil {
		made.Obstacle = *obstacle
	}
	if made.Obstacle != "" {
		run.Load.Decline(made.Obstacle)
		return []Loaded[V]{{Err: declined{made.Obstacle}}}
	}
	if valuesLookSecret(t.who.values) {
		run.Load.Secret.Store(true)
	}
	return []Loaded[V]{{Value: made.Value, null: made.NotFound}}
}

// run calls the handler, and sends exactly one result to ended, even if the handler panics. Attended is true on the
// request's own goroutine, which a panic is left to reach.
func (t *pageTask[V]) run(loadCtx context.Context, run *Run, attended bool, ended chan<- Rendered[V]) {
	made := Rendered[V]{Obstacle: readset.Panicked}
	defer func() { ended <- made }()
	if t.dry {
		defer func() { t.panicked = recover() }()
	} else if !attended {
		defer func() {
			if cause := recover(); cause != nil {
				t.notePanic(cause)
			}
		}()
	}

	run.OnRequestGoroutine = attended
	run.Context, run.cancel = context.WithCancel(context.WithoutCancel(loadCtx))
	defer run.cancel()
	if attended && !t.deadline.IsZero() {
		var stop context.CancelFunc
		run.Context, stop = context.WithDeadline(run.Context, t.deadline)
		defer stop()
	}
	tasks := t.env.Coordinator.Tasks
	// The end of the load cancels the handler, unless the handler goes on for its own request alone.
	stopWatching := context.AfterFunc(loadCtx, func() {
		goesOn := attended && (run.obstacle.Load() != nil || tasks.Stopped())
		if !goesOn {
			run.cancel()
		}
	})
	defer stopWatching()
	run.Load.FollowHandler(run.Context, func(ctx context.Context) {
		run.Context = ctx
		made = t.render(run)
	})
	if run.Context.Err() != nil { // so the handler may have left something out
		made.Obstacle = cmp.Or(made.Obstacle, readset.ContextEnded)
	}
}

// Run is one run of a handler.
type Run struct {
	// Context ends at the request's deadline or when the load is given up, and
	// not when the request's client leaves, since others may wait.
	Context context.Context
	Load    *readpath.Load
	// OnRequestGoroutine is true if the handler runs on the goroutine of its request, and false if it runs in the
	// background.
	OnRequestGoroutine bool
	// Dry is true in a dry run, where the response goes to no other caller and is never served from the cache.
	Dry bool
	// MaxBytes is the size of the largest value that can be cached.
	MaxBytes int

	values   []contextValue
	cancel   context.CancelFunc
	obstacle atomic.Pointer[readset.Obstacle] // set once the response is known not to be shared
	released chan struct{}                    // closed by endLoad
	release  sync.Once
}

// Values is an iterator over the context values that Policy.Partition has read.
func (r *Run) Values(yield func(key, value any) bool) {
	for _, v := range r.values {
		if v.value != nil && !yield(v.key, v.value) {
			return
		}
	}
}

// Release ends the load with an obstacle, so that the other callers stop waiting for it. The handler goes on for
// its own request, as a stream must, and is cancelled when the context until ends.
func (r *Run) Release(until context.Context, obstacle readset.Obstacle) {
	r.endLoad(obstacle)
	stop := context.AfterFunc(until, r.cancel)
	context.AfterFunc(r.Context, func() { stop() })
}

// Abandon cancels the handler, and gives the load an obstacle. If OnRequestGoroutine is true, the load lasts until the
// handler has returned, since the request must know by then whether the handler has written.
func (r *Run) Abandon(obstacle readset.Obstacle) {
	if r.OnRequestGoroutine {
		r.obstacle.CompareAndSwap(nil, &obstacle)
	} else {
		r.endLoad(obstacle)
	}
	r.cancel()
}

// endLoad makes render return an obstacle without waiting for the handler. Only the first call counts.
func (r *Run) endLoad(obstacle readset.Obstacle) {
	r.release.Do(func() {
		r.obstacle.Store(&obstacle)
		r.Load.End()
		close(r.released)
	})
}
