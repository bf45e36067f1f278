package redisconn

import (
	"context"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// infoScript runs INFO on whichever server holds a key now, even if the client's map of the slots is old.
var infoScript = NewScript(`
local info = redis.pcall('INFO', 'server')
return type(info) == 'string' and info or ''
`)

// IsCluster reports whether the keys are spread over several servers.
func (c *Conn) IsCluster() bool { return c.cluster != nil }

// Identity names the server processes behind the client. It changes with a
// restart or a failover, and is empty if the server refuses INFO.
func (c *Conn) Identity() (string, error) {
	cmds, err := c.infoCmds()
	if err == nil {
		err = c.exchange(infoScript, cmds)
	}
	if err != nil {
		return "", err
	}
	var ids []string
	for _, cmd := range cmds {
		info, err := cmd.Text()
		if err != nil && c.cluster != nil {
			return "", err
		}
		_, rest, _ := strings.Cut(info, "run_id:")
		id, _, _ := strings.Cut(rest, "\r")
		ids = append(ids, id)
	}
	slices.Sort(ids)
	return strings.Join(slices.Compact(ids), ""), nil
}

func (c *Conn) infoCmds() (cmds []*redis.Cmd, err error) {
	if c.cluster == nil {
		return []*redis.Cmd{Cmd(0, "info", "server")}, nil
	}
	if !c.cluster.loaded.Load() {
		return nil, breaker.ErrDown
	}
	c.cluster.client.ReloadState(context.Background()) // so that all instances soon agree on a new master
	keys, err := c.probeKeys(context.Background())
	for _, key := range keys {
		cmds = append(cmds, infoScript.Cmd([]string{key}))
	}
	return cmds, err
}
