// Package background owns a component's goroutines, so that closing the component leaves none
// behind. The component starts them with Group.Go, and they watch the group's context. To close, it
// calls Stop and then Wait.
package background

import (
	"context"
	"sync"
	"time"
)

// Group is goroutines that stop together. It is safe for concurrent use.
type Group struct {
	ctx     context.Context
	cancel  context.CancelFunc
	mu      sync.Mutex // orders Go against Stop
	running sync.WaitGroup
}

// NewGroup returns a group that runs until Stop.
func NewGroup() *Group {
	g := &Group{}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// Context returns a context that Stop cancels.
func (g *Group) Context() context.Context { return g.ctx }

// Stopped reports whether Stop has been called.
func (g *Group) Stopped() bool { return g.ctx.Err() != nil }

// Go runs work in a goroutine that Wait waits for. After Stop it runs work on the caller's
// goroutine instead, so that whoever waits for the work's result is still answered.
func (g *Group) Go(work func()) {
	g.mu.Lock()
	stopped := g.Stopped()
	if !stopped {
		g.running.Go(work)
	}
	g.mu.Unlock()
	if stopped {
		work()
	}
}

// Sleep waits for d, or until the group is stopped. It reports whether the group is still running.
func (g *Group) Sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-g.ctx.Done():
	}
	return !g.Stopped()
}

// Stop cancels the group's context, which tells the goroutines to return. It does not wait for them.
func (g *Group) Stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cancel()
}

// Wait waits until every goroutine of the group has returned. Call it after Stop.
func (g *Group) Wait() { g.running.Wait() }
