// Package link is the one way to Redis. It owns the time budget, the breaker
// and the batching of concurrent callers into pipelines.
//
// Nothing is sent twice: every command is marked no-retry. A command that was
// given up on may still run later, so callers send only what is safe then.
package link

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/breaker"
)

// slowLimit bounds a call that no request waits for.
const slowLimit = time.Second

// Link is safe for concurrent use.
type Link struct {
	*breaker.Breaker
	Config
	client  redis.UniversalClient
	cluster *redis.ClusterClient // nil for a single server
	queue   atomic.Pointer[queue]
}

// New connects. An unreachable server is not an error: the Link starts down
// and picks the server up later. A refused password is.
func New(client redis.UniversalClient, cfg Config, component string) (*Link, error) {
	if err := checkClient(client); err != nil {
		return nil, err
	}
	l := &Link{Config: cfg, client: client}
	l.cluster, _ = client.(*redis.ClusterClient)
	l.Breaker = breaker.New(breaker.Config{
		Server: "redis",
		Budget: cfg.Budget,
		Logger: cfg.Logger.With("component", component),
		Probe:  l.probe,
		OnUp:   func(period context.Context) { l.queue.Store(newQueue(period, l)) },
	})
	l.Start()
	if err := l.Call(max(slowLimit, cfg.Budget), l.probe); err != nil {
		if redis.IsAuthError(err) || redis.IsPermissionError(err) {
			l.Close()
			return nil, fmt.Errorf("redis refused the client: %w", err)
		}
		l.Trip(err)
	}
	return l, nil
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
func (l *Link) Do(cmds ...*redis.Cmd) error {
	if err := l.queue.Load().do(cmds); err != nil {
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
func (l *Link) Get(keys, values []string) error {
	return l.queue.Load().get(keys, values)
}

// Aside sends a blocking or bulky command on a connection of its own, outside
// the pipelines that requests wait for. It may take block and a second more.
func (l *Link) Aside(block time.Duration, cmd redis.Cmder) error {
	return l.Call(block+max(slowLimit, l.Budget), func(period context.Context) error {
		err := l.client.Process(period, once{cmd})
		if unhealthy(err) && period.Err() == nil {
			l.Trip(err)
			return breaker.ErrDown
		}
		return err
	})
}

// Build returns a pipeline that is never sent, for building typed commands.
func (l *Link) Build() redis.Cmdable { return l.client.Pipeline() }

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
