package lookup

import (
	"context"
	"sync"
)

// borrowed is a context for a query that a caller waits for. It has the caller's
// values and ends with the caller's context, but lets go of that when the call
// returns: database/sql watches a context from goroutines that can outlive the call.
type borrowed struct {
	context.Context
	mu   sync.RWMutex // guards from
	from context.Context
}

func borrow(from context.Context) (ctx context.Context, giveBack func()) {
	own, cancel := endingWith(context.Background(), from)
	b := &borrowed{Context: own, from: from}
	return b, func() {
		cancel()
		b.mu.Lock()
		defer b.mu.Unlock()
		b.from = context.Background()
	}
}

func (b *borrowed) Value(key any) any {
	if own := b.Context.Value(key); own != nil { // package context asks which one it can cancel
		return own
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.from.Value(key)
}

// endingWith returns a child of parent that also ends with a caller's context, and does not keep that.
func endingWith(parent, caller context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(parent)
	done := caller.Done()
	go func() {
		select {
		case <-done:
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}
