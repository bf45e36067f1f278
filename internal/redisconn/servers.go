package redisconn

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"
)

// IsCluster reports whether the keys are spread over several servers.
func (c *Conn) IsCluster() bool { return c.cluster != nil }

func (c *Conn) eachMaster(ctx context.Context, fn func(context.Context, redis.UniversalClient) error) error {
	if c.cluster == nil {
		return fn(ctx, c.client)
	}
	err := c.cluster.ForEachMaster(ctx, func(ctx context.Context, master *redis.Client) error { return fn(ctx, master) })
	if err != nil {
		c.cluster.ReloadState(ctx)
	}
	return err
}

// probe proves that Redis takes writes, which a demoted or paused master does
// not. It goes through a pipeline, and so warms the connections that requests use.
func (c *Conn) probe(ctx context.Context) error {
	keys := 1
	if c.cluster != nil {
		keys = 64 // enough to land on every master of a usual cluster
		err := c.eachMaster(ctx, func(ctx context.Context, master redis.UniversalClient) error {
			return master.Process(ctx, once{redis.NewCmd(ctx, "ping")})
		})
		if err != nil {
			return err
		}
	}
	pipe := c.client.Pipeline()
	for i := range keys {
		_ = pipe.Process(ctx, once{Cmd(1, "del", c.Prefix+":probe:"+strconv.Itoa(i))}) // only queues
	}
	_, err := pipe.Exec(ctx)
	return err
}

// Identity names the server processes behind the client. It changes with a
// restart or a failover, and is empty if the server refuses INFO.
func (c *Conn) Identity() (string, error) {
	var mu sync.Mutex // guards ids
	var ids []string
	err := c.Call(max(slowLimit, c.Budget), func(ctx context.Context) error {
		return c.eachMaster(ctx, func(ctx context.Context, master redis.UniversalClient) error {
			info := redis.NewStringCmd(ctx, "info", "server")
			if err := master.Process(ctx, once{info}); unhealthy(err) {
				return err
			}
			_, rest, _ := strings.Cut(info.Val(), "run_id:")
			id, _, _ := strings.Cut(rest, "\r")
			mu.Lock()
			defer mu.Unlock()
			ids = append(ids, id)
			return nil
		})
	})
	if err != nil {
		c.Trip(err)
		return "", err
	}
	slices.Sort(ids)
	return strings.Join(ids, ""), nil
}
