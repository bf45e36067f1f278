package redisconn

import (
	"context"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// maxBatch keeps a healthy server's answer to one pipeline far inside the budget.
const maxBatch = 512

// batch is one pipeline and the callers who wait for it.
type batch struct {
	cmds []redis.Cmder

	finished sync.Once
	done     chan struct{}
	err      error // set before done closes
}

func newBatch() *batch { return &batch{done: make(chan struct{})} }

func (b *batch) add(cmds []*redis.Cmd) {
	for _, cmd := range cmds {
		b.cmds = append(b.cmds, cmd)
	}
}

func (b *batch) finish(err error) {
	b.finished.Do(func() {
		b.err = err
		close(b.done)
	})
}

// exec returns an error that concerns all the commands, and leaves the others in them.
// Those for which the client had no connection are sent again, until the period ends.
func (l *link) exec(period context.Context, client redis.Cmdable, cmds []redis.Cmder) error {
	for len(cmds) > 0 && period.Err() == nil {
		pipe := client.Pipeline()
		for _, cmd := range cmds {
			cmd.SetErr(nil)
			_ = pipe.Process(period, once{cmd}) // only queues
		}
		if _, err := pipe.Exec(period); err == nil || unhealthy(err) {
			return err
		}
		var unsent []redis.Cmder
		for _, cmd := range cmds {
			if unhealthy(cmd.Err()) {
				return cmd.Err()
			} else if poolIsFull(cmd.Err()) {
				unsent = append(unsent, cmd)
			}
		}
		cmds = unsent
		if len(unsent) > 0 {
			l.poolRefusals.Add(1)
			time.Sleep(retryPause)
		}
	}
	return period.Err()
}

// pipeline sends commands past the queue, and returns the first error among them.
func (l *link) pipeline(ctx context.Context, cmds ...redis.Cmder) error {
	pipe := l.client.Pipeline()
	for _, cmd := range cmds {
		_ = pipe.Process(ctx, once{cmd}) // only queues
	}
	_, err := pipe.Exec(ctx)
	return err
}

// once stops go-redis from sending a command again after a broken connection.
type once struct{ redis.Cmder }

func (once) NoRetry() bool { return true }
