package redisconn

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// maxBatch keeps a healthy server's answer to one pipeline far inside the budget.
const maxBatch = 512

// batch is one pipeline and the callers who wait for it.
type batch struct {
	cmds  []*redis.Cmd
	keys  []string       // read with one MGET, each key once
	index map[string]int // position in keys

	finished sync.Once
	done     chan struct{}
	values   []any // set before done closes, like err
	err      error
}

func newBatch() *batch { return &batch{done: make(chan struct{})} }

func (b *batch) size() int { return len(b.cmds) + len(b.keys)/4 }

func (b *batch) position(key string) int {
	at, ok := b.index[key]
	if !ok {
		at = len(b.keys)
		b.index[key] = at
		b.keys = append(b.keys, key)
	}
	return at
}

func (b *batch) finish(values []any, err error) {
	b.finished.Do(func() {
		b.values, b.err = values, err
		close(b.done)
	})
}

func (b *batch) isFinished() bool {
	select {
	case <-b.done:
		return true
	default:
		return false
	}
}

// send runs the batch. Its error is about the server, not about one command.
func (l *link) send(ctx context.Context, client redis.Cmdable, b *batch) ([]any, error) {
	reads := l.readCmds(b.keys)
	if err := l.exec(ctx, client, append(b.cmds, reads...)); err != nil {
		return nil, err
	}
	if len(reads) == 0 {
		return nil, nil
	}
	if l.cluster == nil {
		return reads[0].Slice()
	}
	values := make([]any, len(reads))
	for i, cmd := range reads {
		// A key of another type reads as missing, as it does under MGET.
		if err := cmd.Err(); err != nil && !errors.Is(err, redis.Nil) && !redis.HasErrorPrefix(err, "WRONGTYPE") {
			return nil, err
		}
		values[i] = cmd.Val()
	}
	return values, nil
}

// exec returns an error that concerns all the commands, and leaves the others in them.
// Those for which the client had no connection are sent again, until the period ends.
func (l *link) exec(period context.Context, client redis.Cmdable, cmds []*redis.Cmd) error {
	for len(cmds) > 0 && period.Err() == nil {
		pipe := client.Pipeline()
		for _, cmd := range cmds {
			cmd.SetErr(nil)
			_ = pipe.Process(period, once{cmd}) // only queues
		}
		if _, err := pipe.Exec(period); err == nil || unhealthy(err) {
			return err
		}
		var unsent []*redis.Cmd
		for _, cmd := range cmds {
			if unhealthy(cmd.Err()) {
				return cmd.Err()
			} else if poolIsFull(cmd.Err()) {
				unsent = append(unsent, cmd)
			}
		}
		if cmds = unsent; len(unsent) > 0 {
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

func (l *link) readCmds(keys []string) []*redis.Cmd {
	if len(keys) == 0 {
		return nil
	}
	if l.cluster != nil { // MGET may not cross slots
		cmds := make([]*redis.Cmd, len(keys))
		for i, key := range keys {
			cmds[i] = Cmd(1, "get", key)
		}
		return cmds
	}
	args := make([]any, 1, 1+len(keys))
	args[0] = "mget"
	for _, key := range keys {
		args = append(args, key)
	}
	return []*redis.Cmd{Cmd(1, args...)}
}
