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

// Identity returns a text that identifies the server processes behind the client, made of their run
// ids. It changes with a restart or a failover. It is empty if a server refuses INFO, or has no run
// id of its own.
func (c *Conn) Identity() (string, error) {
	if c.cluster != nil && c.cluster.loaded.Load() {
		c.cluster.client.ReloadState(context.Background()) // so that all instances soon agree on a new master
	}
	infos, err := c.info()
	return identityOf(infos), err
}

func identityOf(infos []info) string {
	var ids []string
	for _, info := range infos {
		id := info.field("run_id")
		if strings.Trim(id, "0") == "" { // ElastiCache Serverless always says 0
			return ""
		}
		ids = append(ids, id)
	}
	slices.Sort(ids)
	return strings.Join(slices.Compact(ids), "")
}

// info is the "server" section of a server's reply to INFO. It is empty if the server refuses the command.
type info string

func (i info) field(name string) string {
	_, rest, _ := strings.Cut(string(i), "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// info returns the info of every master.
func (c *Conn) info() (infos []info, err error) {
	cmds, err := c.infoCmds()
	if err == nil {
		err = c.exchange(infoScript, cmds)
	}
	if err != nil {
		return nil, err
	}
	for _, cmd := range cmds {
		text, err := cmd.Text()
		if err != nil && c.cluster != nil {
			return nil, err
		}
		infos = append(infos, info(text))
	}
	return infos, nil
}

func (c *Conn) infoCmds() (cmds []*redis.Cmd, err error) {
	if c.cluster == nil {
		return []*redis.Cmd{Cmd(0, "info", "server")}, nil
	}
	if !c.cluster.loaded.Load() {
		return nil, breaker.ErrDown
	}
	keys, err := c.probeKeys(context.Background())
	for _, key := range keys {
		cmds = append(cmds, infoScript.Cmd([]string{key}))
	}
	return cmds, err
}
