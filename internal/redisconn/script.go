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

// calledBy returns s if cmd calls that script, and otherwise nil.
func calledBy(cmd *redis.Cmd, s *Script) *Script {
	if args := cmd.Args(); s != nil && len(args) > 1 && (args[1] == s.hash || args[1] == s.source) {
		return s
	}
	return nil
}

// EvalCmd builds a call of a script. Either verb is "eval" and script is the source, or verb is
// "evalsha" and script is the hash.
func EvalCmd(verb, script string, keys []string, args []any) *redis.Cmd {
	all := make([]any, 0, 3+len(keys)+len(args))
	all = append(all, verb, script, len(keys))
	for _, key := range keys {
		all = append(all, key)
	}
	return Cmd(3, append(all, args...)...)
}

// withSource returns a copy of a script's call that carries the source, so that the server need not
// know the script. If s is nil, as for a call of redis_rate's script, the copy is unchanged.
func (s *Script) withSource(call *redis.Cmd) *redis.Cmd {
	args := slices.Clone(call.Args())
	if s != nil {
		args[0], args[1] = "eval", s.source
	}
	return Cmd(3, args...)
}
