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
	cmds []redis.Cmder
	keys []string // read with one MGET, each key once

	finished sync.Once
	done     chan struct{}
	values   []string // set before done closes, like err
	err      error
}

func newBatch() *batch { return &batch{done: make(chan struct{})} }

func (b *batch) size() int { return len(b.cmds) + len(b.keys)/4 }

func (b *batch) add(cmds []*redis.Cmd) {
	for _, cmd := range cmds {
		b.cmds = append(b.cmds, cmd)
	}
}

func (b *batch) finish(values []string, err error) {
	b.finished.Do(func() {
		b.values, b.err = values, err
		close(b.done)
	})
}

// send runs the batch. Its error is about the server, not about one command.
func (l *link) send(ctx context.Context, client redis.Cmdable, b *batch) ([]string, error) {
	if l.cluster != nil || len(b.keys) == 0 {
		return l.sendWithGets(ctx, client, b)
	}
	args := append(make([]any, 0, 1+len(b.keys)), "mget")
	for _, key := range b.keys {
		args = append(args, key)
	}
	mget := redis.NewStringSliceCmd(ctx, args...)
	if err := l.exec(ctx, client, append(b.cmds, mget)); err != nil {
		return nil, err
	}
	return mget.Result()
}

// sendWithGets reads each key by itself, since on a Cluster MGET may not cross slots.
func (l *link) sendWithGets(ctx context.Context, client redis.Cmdable, b *batch) ([]string, error) {
	cmds, reads := b.cmds, make([]*redis.Cmd, len(b.keys))
	for i, key := range b.keys {
		reads[i] = Cmd(1, "get", key)
		cmds = append(cmds, reads[i])
	}
	if err := l.exec(ctx, client, cmds); err != nil {
		return nil, err
	}
	values := make([]string, len(reads))
	for i, cmd := range reads {
		// A key of another type reads as missing, as it does under MGET.
		if err := cmd.Err(); err != nil && !errors.Is(err, redis.Nil) && !redis.HasErrorPrefix(err, "WRONGTYPE") {
			return nil, err
		}
		values[i], _ = cmd.Val().(string)
	}
	return values, nil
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
