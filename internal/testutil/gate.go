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

// ProcessHook implements redis.Hook.
func (g *Gate) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		err := next(ctx, cmd)
		if cmd.Name() == g.command {
			g.shut.RLock()
			defer g.shut.RUnlock()
		}
		return err
	}
}

// DialHook implements redis.Hook.
func (*Gate) DialHook(next redis.DialHook) redis.DialHook { return next }

// ProcessPipelineHook implements redis.Hook.
func (*Gate) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}
