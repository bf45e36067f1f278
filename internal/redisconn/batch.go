package redisconn

import (
	"context"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// maxBatch is the number of commands at which a batch is full. It keeps a healthy server's answer
// to one pipeline well within the budget.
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

// finish releases the batch's callers with err. A worker and the watchdog may both call it, and
// only the first call counts.
func (b *batch) finish(err error) {
	b.finished.Do(func() {
		b.err = err
		close(b.done)
	})
}

// exec sends cmds as one pipeline. It returns an error only if the server or the connection is
// unhealthy, or the period has ended. The error of a single command is left in that command.
// Commands for which the client had no free connection are sent again, until the period ends.
func (l *link) exec(period context.Context, client redis.Cmdable, cmds []redis.Cmder) error {
	for len(cmds) > 0 && period.Err() == nil {
		pipe := client.Pipeline()
		for _, cmd := range cmds {
			cmd.SetErr(nil)
			_ = pipe.Process(period, once{cmd}) // only adds the command to the pipeline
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

// pipeline sends cmds as a pipeline of their own, bypassing the queue and its watchdog. It returns
// the first error among them.
func (l *link) pipeline(ctx context.Context, cmds ...redis.Cmder) error {
	pipe := l.client.Pipeline()
	for _, cmd := range cmds {
		_ = pipe.Process(ctx, once{cmd}) // only adds the command to the pipeline
	}
	_, err := pipe.Exec(ctx)
	return err
}

// once stops go-redis from sending a command again after a broken connection.
type once struct{ redis.Cmder }

func (once) NoRetry() bool { return true }
