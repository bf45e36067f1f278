package lookup

import (
	"context"
	"time"
)

// roomCheck is how often a caller in a transaction looks at the pool while it waits for a load.
const roomCheck = 2 * time.Millisecond

// whileWaiting returns the context in which a caller waits for loads. For a caller in a transaction, that context
// ends when the pool has no free connection. Otherwise this deadlock could occur:
//
//  1. Transactions hold all the pool's connections.
//  2. Each waits for a load.
//  3. The loads wait for a connection.
func (e *Env) whileWaiting(ctx context.Context, who caller) (_ context.Context, stop func()) {
	if !who.inTransaction {
		return ctx, func() {}
	}
	waiting, giveUp := borrow(ctx)
	go func() {
		ticker := time.NewTicker(roomCheck)
		defer ticker.Stop()
		for {
			select {
			case <-waiting.Done():
				return
			case <-ticker.C:
				if !e.Monitor.Main.HasFreeConnection() {
					giveUp()
				}
			}
		}
	}()
	return waiting, giveUp
}
