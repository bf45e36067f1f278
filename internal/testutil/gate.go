package testutil

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"
)

// Gate is a go-redis hook that holds back the answers to one command.
type Gate struct {
	command string
	shut    sync.RWMutex
}

// NewGate returns an open gate.
func NewGate(command string) *Gate { return &Gate{command: command} }

// Shut holds answers back until open is called.
func (g *Gate) Shut() (open func()) {
	g.shut.Lock()
	return g.shut.Unlock
}

func (g *Gate) pass(cmd redis.Cmder) {
	if cmd.Name() == g.command {
		g.shut.RLock()
		defer g.shut.RUnlock()
	}
}

// ProcessHook implements redis.Hook.
func (g *Gate) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		defer g.pass(cmd)
		return next(ctx, cmd)
	}
}

// ProcessPipelineHook implements redis.Hook. It lets by a pipeline that has other commands too.
func (g *Gate) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if len(cmds) == 1 {
			defer g.pass(cmds[0])
		}
		return next(ctx, cmds)
	}
}

// DialHook implements redis.Hook.
func (*Gate) DialHook(next redis.DialHook) redis.DialHook { return next }
