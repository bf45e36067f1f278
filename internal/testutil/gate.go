package testutil

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"
)

// Gate is a go-redis hook that can hold back the replies to one command. Redis has run the command by then, so a
// test can act between a command's effect and the moment that its caller learns of it.
type Gate struct {
	command string
	shut    sync.RWMutex
}

// NewGate returns an open gate for a command, whose name is in lower case.
func NewGate(command string) *Gate { return &Gate{command: command} }

// Shut holds replies back until open is called.
func (g *Gate) Shut() (open func()) {
	g.shut.Lock()
	return g.shut.Unlock
}

// pass waits while the gate is shut, if cmd is the gate's command.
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

// ProcessPipelineHook implements redis.Hook. It holds back only a pipeline that consists of the gate's command.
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
