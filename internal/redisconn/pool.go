package redisconn

import (
	"context"
	"reflect"

	"github.com/redis/go-redis/v9"
)

// poolCounts is how often callers have found the client's pool full, have got a
// working connection from it, and have had it open one.
type poolCounts struct {
	waits, reuses uint32
	dials         dialCounts
}

// dialCounts changes when the client has to open a connection. Their sum would not, if one
// caller got its connection while the next asked for one.
type dialCounts struct{ misses, pending uint32 }

func (c *dialCounts) add(stats *redis.PoolStats) {
	c.misses += stats.Misses
	c.pending += stats.PendingRequests
}

func (l *link) poolCounts() poolCounts {
	counts := poolCounts{waits: l.poolRefusals.Load()}
	if l.cluster == nil {
		counts.add(l.client.PoolStats())
		return counts
	}
	// A ClusterClient's own sum has masters that a shard does not use, and in go-redis 9.19 no waits.
	for _, key := range *l.probed.Load() {
		if master, err := l.cluster.client.MasterForKey(context.Background(), key); err == nil {
			counts.add(master.PoolStats())
		}
	}
	return counts
}

func (c *poolCounts) add(stats *redis.PoolStats) {
	c.waits += stats.WaitCount
	c.reuses += stats.Hits
	c.dials.add(stats)
	// The pool for pipelines is looked up by name, since older versions of go-redis have none.
	if field := reflect.ValueOf(stats).Elem().FieldByName("PipelineStats"); field.IsValid() && !field.IsNil() {
		c.dials.add(field.Convert(reflect.TypeOf(stats)).Interface().(*redis.PoolStats))
	}
}
