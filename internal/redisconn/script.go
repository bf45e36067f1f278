package redisconn

import (
	"slices"

	"github.com/redis/go-redis/v9"
)

// Script is a Lua script with at least one key. All its keys must share a slot.
type Script struct{ source, hash string }

// NewScript prepares source for Run.
func NewScript(source string) *Script {
	return &Script{source: source, hash: redis.NewScript(source).Hash()}
}

// Cmd builds a call of the script.
func (s *Script) Cmd(keys []string, args ...any) *redis.Cmd {
	return EvalCmd("evalsha", s.hash, keys, args)
}

// EvalCmd builds an EVAL or EVALSHA command.
func EvalCmd(verb, script string, keys []string, args []any) *redis.Cmd {
	all := make([]any, 0, 3+len(keys)+len(args))
	all = append(all, verb, script, len(keys))
	for _, key := range keys {
		all = append(all, key)
	}
	return Cmd(3, append(all, args...)...)
}

// Run is Do for commands among which are calls of s. Those that the server
// refused for not knowing the script did not run, and are sent with its source.
func (c *Conn) Run(s *Script, cmds ...*redis.Cmd) error {
	if err := c.queue.Load().do(cmds); err != nil {
		return err
	}
	var refused, again []*redis.Cmd
	for _, cmd := range cmds {
		if err := cmd.Err(); err != nil && redis.HasErrorPrefix(err, "NOSCRIPT") {
			args := slices.Clone(cmd.Args())
			args[0], args[1] = "eval", s.source
			refused, again = append(refused, cmd), append(again, Cmd(3, args...))
		}
	}
	if len(again) > 0 {
		if err := c.queue.Load().do(again); err != nil {
			return err
		}
		for i, cmd := range refused {
			cmd.SetVal(again[i].Val())
			cmd.SetErr(again[i].Err())
		}
	}
	return firstError(cmds)
}
