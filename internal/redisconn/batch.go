package redisconn

import (
	"context"
	"errors"
	"sync"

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

// send runs the batch. Its error is about the server, not about one command.
func (c *Conn) send(ctx context.Context, b *batch) ([]any, error) {
	reads := c.readCmds(b.keys)
	if err := c.exec(ctx, append(b.cmds, reads...)); err != nil {
		return nil, err
	}
	if len(reads) == 0 {
		return nil, nil
	}
	if c.cluster == nil {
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

func (c *Conn) exec(ctx context.Context, cmds []*redis.Cmd) (err error) {
	if len(cmds) == 1 {
		err = c.client.Process(ctx, once{cmds[0]})
	} else {
		pipe := c.client.Pipeline()
		for _, cmd := range cmds {
			_ = pipe.Process(ctx, once{cmd}) // only queues
		}
		_, err = pipe.Exec(ctx)
	}
	if err == nil || unhealthy(err) {
		return err
	}
	for _, cmd := range cmds {
		if unhealthy(cmd.Err()) {
			return cmd.Err()
		}
	}
	return nil
}

func (c *Conn) readCmds(keys []string) []*redis.Cmd {
	if len(keys) == 0 {
		return nil
	}
	if c.cluster != nil { // MGET may not cross slots
		cmds := make([]*redis.Cmd, len(keys))
		for i, key := range keys {
			cmds[i] = Cmd(1, "get", key)
		}
		return cmds
	}
	args := make([]any, 1, 1+len(keys))
	args[0] = "mget"
	for i := range keys {
		args = append(args, &keys[i]) // a pointer goes into an interface without allocating
	}
	return []*redis.Cmd{Cmd(1, args...)}
}
