package link

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"
)

func (l *Link) eachMaster(ctx context.Context, fn func(context.Context, redis.UniversalClient) error) error {
	if l.cluster == nil {
		return fn(ctx, l.client)
	}
	err := l.cluster.ForEachMaster(ctx, func(ctx context.Context, c *redis.Client) error { return fn(ctx, c) })
	if err != nil {
		l.cluster.ReloadState(ctx)
	}
	return err
}

// probe proves that Redis takes writes, which a demoted or paused master does
// not. It goes through a pipeline, and so warms the connections that requests use.
func (l *Link) probe(ctx context.Context) error {
	keys := 1
	if l.cluster != nil {
		keys = 64 // enough to land on every master of a usual cluster
		err := l.eachMaster(ctx, func(ctx context.Context, c redis.UniversalClient) error {
			return c.Process(ctx, once{redis.NewCmd(ctx, "ping")})
		})
		if err != nil {
			return err
		}
	}
	pipe := l.client.Pipeline()
	for i := range keys {
		_ = pipe.Process(ctx, once{Cmd(1, "del", l.Prefix+":probe:"+strconv.Itoa(i))}) // only queues
	}
	_, err := pipe.Exec(ctx)
	return err
}

// Identity names the server processes behind the client. It changes with a
// restart or a failover, and is empty if the server refuses INFO.
func (l *Link) Identity() (string, error) {
	var mu sync.Mutex // guards ids
	var ids []string
	err := l.Call(max(slowLimit, l.Budget), func(ctx context.Context) error {
		return l.eachMaster(ctx, func(ctx context.Context, c redis.UniversalClient) error {
			info := redis.NewStringCmd(ctx, "info", "server")
			if err := c.Process(ctx, once{info}); unhealthy(err) {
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
		l.Trip(err)
		return "", err
	}
	slices.Sort(ids)
	return strings.Join(ids, ""), nil
}
