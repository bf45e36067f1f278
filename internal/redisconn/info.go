package redisconn

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// infoScript runs INFO on whichever server holds a key now, even if the client's map of the slots is old.
var infoScript = NewScript(`
local info = redis.pcall('INFO', ARGV[1])
return type(info) == 'string' and info or ''
`)

// IsCluster reports whether the keys are spread over several servers.
func (c *Conn) IsCluster() bool { return c.cluster != nil }

// Identity names the server processes behind the client. It changes with a
// restart or a failover, and is empty if a server refuses INFO or gives no id of its own.
func (c *Conn) Identity() (string, error) {
	if c.cluster != nil && c.cluster.loaded.Load() {
		c.cluster.client.ReloadState(context.Background()) // so that all instances soon agree on a new master
	}
	infos, err := c.info("server")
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

// evictionTTL is how long a change of the server's settings can go unnoticed.
const evictionTTL = time.Second

// eviction is what is known of whether Redis may evict keys.
type eviction struct {
	asking  atomic.Bool
	askedAt atomic.Pointer[time.Time]
	never   atomic.Bool // as of askedAt
}

// NeverEvicts reports whether every master has said, within the last second, that it has no
// limit on memory or refuses writes at that limit. It does not wait: it asks in the background
// for the sake of later calls.
func (c *Conn) NeverEvicts() bool {
	e, age := &c.eviction, evictionTTL
	if askedAt := e.askedAt.Load(); askedAt != nil {
		age = time.Since(*askedAt)
	}
	if age >= evictionTTL/2 && e.asking.CompareAndSwap(false, true) {
		c.Go(func() {
			defer e.asking.Store(false)
			now := time.Now()
			infos, err := c.Background().info("memory")
			e.never.Store(err == nil && !slices.ContainsFunc(infos, info.mayEvict))
			e.askedAt.Store(&now)
		})
	}
	return age < evictionTTL && e.never.Load()
}

// info is one section of a server's INFO. It is empty if the server refuses that.
type info string

func (i info) field(name string) string {
	_, rest, _ := strings.Cut(string(i), "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

func (i info) mayEvict() bool {
	return i.field("maxmemory") != "0" && i.field("maxmemory_policy") != "noeviction"
}

// info asks every master.
func (c *Conn) info(section string) (infos []info, err error) {
	cmds, err := c.infoCmds(section)
	if err == nil {
		err = c.exchange([]*Script{infoScript}, cmds)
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

func (c *Conn) infoCmds(section string) (cmds []*redis.Cmd, err error) {
	if c.cluster == nil {
		return []*redis.Cmd{Cmd(0, "info", section)}, nil
	}
	if !c.cluster.loaded.Load() {
		return nil, breaker.ErrDown
	}
	keys, err := c.probeKeys(context.Background())
	for _, key := range keys {
		cmds = append(cmds, infoScript.Cmd([]string{key}, section))
	}
	return cmds, err
}
