package cacheaside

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
	own, cancel := context.WithCancel(context.Background())
	b, done := &borrowed{Context: own, from: from}, from.Done()
	go func() {
		select {
		case <-done:
			cancel()
		case <-own.Done():
		}
	}()
	return b, func() {
		cancel()
		b.mu.Lock()
		defer b.mu.Unlock()
		b.from = context.Background()
	}
}

func (b *borrowed) Value(key any) any {
	b.mu.RLock()
	defer b.mu.RUnlock()
	if v := (contextValue{key, b.from.Value(key)}); !v.isContext() {
		return v.value
	}
	return nil
}
