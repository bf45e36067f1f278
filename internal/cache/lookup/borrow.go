package lookup

import (
	"context"
	"sync"
)

// borrowed is a context for a query that a caller waits for. It has the caller's values and ends with the caller's
// context, but drops its reference to that context when the call returns. The reason is that database/sql watches a
// context from goroutines that can outlive the call, and a *gin.Context is reused for another request.
type borrowed struct {
	context.Context
	mu   sync.RWMutex // guards from
	from context.Context
}

// borrow returns a borrowed context. Calling giveBack cancels it, and cuts it off from the caller's values.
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
	if own := b.Context.Value(key); own != nil { // this is how package context finds the parent to cancel by
		return own
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	return b.from.Value(key)
}

// endingWith returns a child of parent that also ends when the caller's context does. It keeps only that context's
// Done channel, and has none of its values.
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
