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

// A loader is meant to pass on its handle and its context, which both carry its Load. One
// that uses the program's own handle, or context.Background(), would be cached past writes
// that concern it, or wait for a slot while it holds one. All that still links such a call
// to its load is the goroutine.
//
// A goroutine's number can be had only by printing its stack, which is slow. So Running first
// looks among its callers for follow, which takes about a microsecond, and only while a load runs.
//
// A request's handler is also given profiler labels, which the goroutines that it starts inherit.
var running struct {
	count atomic.Int64
	loads sync.Map // by a goroutine's number, and by the address of its labels
}

// Go has no other way to read a goroutine's labels, and has promised to keep these two; see go.dev/issue/67401.

//go:linkname goroutineLabels runtime/pprof.runtime_getProfLabel
func goroutineLabels() unsafe.Pointer

//go:linkname setGoroutineLabels runtime/pprof.runtime_setProfLabel
func setGoroutineLabels(labels unsafe.Pointer)

// Run calls a loader, so that Running finds the load from there. It reports whether a
// statement has failed, which the loader may have ignored, or has not ended.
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

// FollowHandler runs one between Begin and End. Running finds the load from there, and from the goroutines
// that it starts. The handler's context has the labels too, since pprof.Do and tracers restore them from that.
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

func (l *Load) follow(work func()) {
	if Labelled() != nil { // a handler has started this load, whose statements are not the handler's
		defer setGoroutineLabels(goroutineLabels())
		setGoroutineLabels(nil)
	}
	number := goroutineNumber()
	if outer, nested := running.loads.Swap(number, l); nested {
		defer running.loads.Store(number, outer)
	} else {
		defer running.loads.Delete(number)
	}
	callLoader(work)
}

//go:noinline
func callLoader(loader func()) { loader() }

// inLoader is the return address that callLoader leaves on the stack.
var inLoader = func() uintptr {
	var callers [1]uintptr
	callLoader(func() { runtime.Callers(2, callers[:]) })
	return callers[0]
}()

// Running returns the load whose loader has called it on this goroutine, or whose handler has started that, or nil.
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

// Labelled is Running by the goroutine's labels alone, which is quick enough for a hit.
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
