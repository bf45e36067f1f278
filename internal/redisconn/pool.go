package redisconn

import (
	"context"
	"reflect"

	"github.com/redis/go-redis/v9"
)

// poolCounts is the counters of the client's connection pool. The watchdog compares two readings
// to tell a pipeline that waits for a connection from one that waits for Redis.
type poolCounts struct {
	waits  uint32 // times that a caller has found the pool full
	reuses uint32 // times that a caller has got an open connection from it
	dials  dialCounts
}

// dialCounts is two counters, of which at least one changes when the client has to open a
// connection. They are kept apart because their sum would stay the same if one caller got its
// connection while the next asked for one.
type dialCounts struct{ misses, pending uint32 }

func (c *dialCounts) add(stats *redis.PoolStats) {
	c.misses += stats.Misses
	c.pending += stats.PendingRequests
}

// poolCounts reads the counters of the pools that the link uses.
func (l *link) poolCounts() poolCounts {
	counts := poolCounts{waits: l.poolRefusals.Load()}
	if l.cluster == nil {
		counts.add(l.client.PoolStats())
		return counts
	}
	// A ClusterClient's own PoolStats would not do: it includes masters that a shard does not use,
	// and in go-redis 9.19 it leaves out the waits.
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
