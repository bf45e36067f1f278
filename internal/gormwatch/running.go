package gormwatch

import (
	"bytes"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// A loader is meant to pass on its handle and its context, which both carry its Load. One
// that uses the program's own handle, or context.Background(), would be cached past writes
// that concern it, or wait for a slot while it holds one. All that still links such a call
// to its load is the goroutine.
//
// A goroutine's number can be had only by printing its stack, which is slow. So Running first
// looks among its callers for Run, which takes about a microsecond, and only while a load runs.
var running struct {
	count atomic.Int64
	loads sync.Map // by goroutine
}

// Run calls a loader, so that Running finds the load from there. It reports whether a
// statement has failed, which the loader may have ignored.
func (l *Load) Run(loader func()) (statementFailed bool) {
	l.setOutcomes([]func() error{})
	defer l.setOutcomes(nil)
	if l.Direct {
		loader()
	} else {
		l.runAsRunning(loader)
	}
	return l.statementFailed()
}

func (l *Load) runAsRunning(loader func()) {
	id := goroutine()
	outer, nested := running.loads.Swap(id, l)
	running.count.Add(1)
	defer func() {
		if running.count.Add(-1); nested {
			running.loads.Store(id, outer)
		} else {
			running.loads.Delete(id)
		}
	}()
	callLoader(loader)
}

//go:noinline
func callLoader(loader func()) { loader() }

// inLoader is the return address that callLoader leaves on the stack.
var inLoader = func() uintptr {
	var callers [1]uintptr
	callLoader(func() { runtime.Callers(2, callers[:]) })
	return callers[0]
}()

// Running returns the load whose loader has called it on this goroutine, or nil.
func Running() *Load {
	if running.count.Load() == 0 {
		return nil
	}
	var callers [128]uintptr
	if !slices.Contains(callers[:runtime.Callers(2, callers[:])], inLoader) {
		return nil
	}
	found, _ := running.loads.Load(goroutine())
	l, _ := found.(*Load)
	return l
}

// goroutine returns the start of a stack trace, such as "goroutine 18 ".
func goroutine() string {
	trace := make([]byte, 32)
	name, _, _ := bytes.Cut(trace[:runtime.Stack(trace, false)], []byte("["))
	return string(name)
}
