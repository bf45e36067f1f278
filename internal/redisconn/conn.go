// Package redisconn is the one way to Redis, so that every component degrades
// alike. It adds three things to the user's go-redis client, whatever its options.
//
// A budget. go-redis ignores deadlines by default, and a frozen server would hold
// a request for many seconds. So commands run on goroutines of this package, and a
// caller is released when its pipeline has gone unanswered for the budget. The
// price is two hand-overs between goroutines for each call.
//
// A breaker. After one such failure no request waits at all, until a background
// probe finds the server healthy; see package breaker.
//
// Batching. Callers that arrive while a pipeline is on its way share the next one.
//
// Nothing is ever sent twice, because a retry can repeat what has already run:
//
//  1. Redis takes a token, and its answer is lost.
//  2. The client sends the command again.
//  3. One request is charged twice.
//
// A command that was given up on may still run later, so callers send only what
// is safe then.
package redisconn

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// slowLimit bounds a call that no request waits for.
const slowLimit = time.Second

// Conn is safe for concurrent use.
type Conn struct {
	*breaker.Breaker
	Config
	client  redis.UniversalClient
	cluster *redis.ClusterClient // nil for a single server
	queue   atomic.Pointer[queue]
}

// New connects. An unreachable server is not an error: the Conn starts down
// and picks the server up later. A refused password is.
func New(client redis.UniversalClient, cfg Config, component string) (*Conn, error) {
	if err := checkClient(client); err != nil {
		return nil, err
	}
	c := &Conn{Config: cfg, client: client}
	c.cluster, _ = client.(*redis.ClusterClient)
	c.Breaker = breaker.New(breaker.Config{
		Server: "redis",
		Budget: cfg.Budget,
		Logger: cfg.Logger.With("component", component),
		Probe:  c.probe,
		OnUp:   func(period context.Context) { c.queue.Store(newQueue(period, c)) },
	})
	c.Start()
	if err := c.Call(max(slowLimit, cfg.Budget), c.probe); err != nil {
		if redis.IsAuthError(err) || redis.IsPermissionError(err) {
			c.Close()
			return nil, fmt.Errorf("redis refused the client: %w", err)
		}
		c.Trip(err)
	}
	return c, nil
}

// Cmd builds a command whose first key is args[keyAt].
func Cmd(keyAt int8, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(context.Background(), args...)
	cmd.SetFirstKeyPos(keyAt)
	return cmd
}

// once stops go-redis from sending a command again after a broken connection.
type once struct{ redis.Cmder }

func (once) NoRetry() bool { return true }

// Do sends cmds in the next pipeline and returns the first error among them,
// redis.Nil aside. After breaker.ErrDown the commands must not be read.
func (c *Conn) Do(cmds ...*redis.Cmd) error {
	if err := c.queue.Load().do(cmds); err != nil {
		return err
	}
	return firstError(cmds)
}

func firstError(cmds []*redis.Cmd) error {
	for _, cmd := range cmds {
		if err := cmd.Err(); err != nil && !errors.Is(err, redis.Nil) {
			return err
		}
	}
	return nil
}

// Get reads string keys into values, "" for a missing one. Callers in one
// pipeline share one read, which is sent after all of them have asked.
func (c *Conn) Get(keys, values []string) error {
	return c.queue.Load().get(keys, values)
}

// Aside sends a blocking or bulky command on a connection of its own, outside
// the pipelines that requests wait for. It may take block and a second more.
func (c *Conn) Aside(block time.Duration, cmd redis.Cmder) error {
	return c.Call(block+max(slowLimit, c.Budget), func(period context.Context) error {
		err := c.client.Process(period, once{cmd})
		if unhealthy(err) && period.Err() == nil {
			c.Trip(err)
			return breaker.ErrDown
		}
		return err
	})
}

// Build returns a pipeline that is never sent, for building typed commands.
func (c *Conn) Build() redis.Cmdable { return c.client.Pipeline() }

// unhealthy tells a sick server or connection from an answer about one command.
func unhealthy(err error) bool {
	if err == nil || errors.Is(err, redis.Nil) {
		return false
	}
	if _, answered := errors.AsType[redis.Error](err); !answered {
		return true
	}
	for _, prefix := range []string{"LOADING", "NOREPLICAS", "MISCONF", "READONLY", "CLUSTERDOWN", "MASTERDOWN", "BUSY ", "UNBLOCKED", "NOAUTH", "WRONGPASS"} {
		if redis.HasErrorPrefix(err, prefix) {
			return true
		}
	}
	return false
}
