package readpath

import (
	"bytes"
	"context"
	"runtime"
	"runtime/pprof"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// running holds the loads that are in progress, so that one can be found from a goroutine.
//
// A loader is meant to pass on its handle and its context, which both carry its Load. If it uses the program's own
// handle, or context.Background(), its result would be cached past writes that concern it, or it would wait for a
// slot while it holds one. All that still links such a call to its load is the goroutine.
//
// A goroutine's number can be had only by printing its stack, which is slow. So Running first looks for callLoader
// among its callers, which takes about a microsecond, and it does even that only while some load runs.
//
// A request's handler is also given profiler labels, which the goroutines that it starts inherit.
var running struct {
	count atomic.Int64 // of the loads that have begun and not ended, other than Direct ones
	loads sync.Map     // each *Load, by its goroutine's number, and a handler's also by the address of its labels
}

// Go has no other way to read a goroutine's labels, and has promised to keep these two; see go.dev/issue/67401.

//go:linkname goroutineLabels runtime/pprof.runtime_getProfLabel
func goroutineLabels() unsafe.Pointer

//go:linkname setGoroutineLabels runtime/pprof.runtime_setProfLabel
func setGoroutineLabels(labels unsafe.Pointer)

// Run calls loader between Begin and End, so that Running finds the load from inside it. It reports whether one of
// the load's statements has failed, which the loader may have ignored, or is still running.
func (l *Load) Run(loader func()) (statementFailed bool) {
	l.Begin()
	defer l.End()
	if l.Direct || l.Handler != nil {
		loader()
	} else {
		l.follow(loader)
	}
	return l.endWithOutcomes()
}

// FollowHandler runs a request's handler, and must be called between Begin and End. Running finds the load from the
// handler, and from the goroutines that the handler starts. The handler's context has the labels too, since
// pprof.Do and tracers restore a goroutine's labels from the context.
func (l *Load) FollowHandler(ctx context.Context, handler func(context.Context)) {
	ctx = pprof.WithLabels(ctx, pprof.Labels("ginshield", "handler"))
	l.follow(func() {
		defer setGoroutineLabels(goroutineLabels())
		pprof.SetGoroutineLabels(ctx)
		labels := goroutineLabels()
		running.loads.Store(labels, l)
		defer running.loads.Delete(labels)
		handler(ctx)
	})
}

// follow runs work with the load registered for this goroutine. It then restores the load that was registered
// before.
func (l *Load) follow(work func()) {
	if Labelled() != nil { // a handler has started this load, whose statements are not the handler's
		defer setGoroutineLabels(goroutineLabels())
		setGoroutineLabels(nil)
	}
	number := goroutineNumber()
	outer, nested := running.loads.Swap(number, l)
	if nested {
		defer running.loads.Store(number, outer)
	} else {
		defer running.loads.Delete(number)
	}
	callLoader(work)
}

// callLoader calls loader, and so leaves a frame on the stack that Running can recognise.
//
//go:noinline
func callLoader(loader func()) { loader() }

// inLoader is the return address that callLoader leaves on the stack.
var inLoader = func() uintptr {
	var callers [1]uintptr
	callLoader(func() { runtime.Callers(2, callers[:]) })
	return callers[0]
}()

// Running returns the load whose loader is running on this goroutine, or whose handler has started this goroutine.
// It returns nil if there is none.
func Running() *Load {
	if running.count.Load() == 0 {
		return nil
	}
	if l := Labelled(); l != nil {
		return l
	}
	var callers [128]uintptr
	if !slices.Contains(callers[:runtime.Callers(2, callers[:])], inLoader) {
		return nil
	}
	found, _ := running.loads.Load(goroutineNumber())
	l, _ := found.(*Load)
	return l.unlessEnded()
}

// Labelled is like Running, but goes by the goroutine's labels alone, and so finds only a handler's load. It is
// quick enough for a hit.
func Labelled() *Load {
	labels := goroutineLabels()
	if labels == nil {
		return nil
	}
	found, _ := running.loads.Load(labels)
	l, _ := found.(*Load)
	return l.unlessEnded()
}

// goroutineNumber returns the start of a stack trace, such as "goroutine 18 ".
func goroutineNumber() string {
	trace := make([]byte, 32)
	name, _, _ := bytes.Cut(trace[:runtime.Stack(trace, false)], []byte("["))
	return string(name)
}
