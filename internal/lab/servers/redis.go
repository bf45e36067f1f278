package servers

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// Cluster is three masters.
type Cluster struct {
	Masters []*testutil.Server
	nodes   []*redis.Client
}

// NewCluster starts a Redis Cluster.
func NewCluster(t testing.TB) *Cluster {
	ctx, c := context.Background(), &Cluster{}
	for i := range 3 {
		bus := testutil.FreePort(t)
		s := testutil.Redis(t, "--cluster-enabled", "yes", "--cluster-port", bus)
		node := testutil.Client(t, s.Addr)
		cachetest.Check(t, node.ClusterAddSlotsRange(ctx, i*16384/3, (i+1)*16384/3-1).Err())
		for _, other := range c.nodes {
			host, port, _ := net.SplitHostPort(s.Addr)
			cachetest.Check(t, other.Do(ctx, "cluster", "meet", host, port, bus).Err())
		}
		c.Masters, c.nodes = append(c.Masters, s), append(c.nodes, node)
	}
	for _, node := range c.nodes {
		testutil.Eventually(t, "the cluster is up", func() bool { return strings.Contains(node.ClusterInfo(ctx).Val(), "cluster_state:ok") })
	}
	return c
}

// Client returns a client with default options.
func (c *Cluster) Client() redis.UniversalClient {
	return redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{c.Masters[0].Addr, c.Masters[1].Addr}})
}

// MoveSlot migrates the slot of a key to the next master, a key at a time.
func (c *Cluster) MoveSlot(key string) error {
	ctx := context.Background()
	slot := int(c.nodes[0].ClusterKeySlot(ctx, key).Val())
	owner := (3*slot + 2) / 16384
	from, to := c.nodes[owner], c.nodes[(owner+1)%3]
	fromID, toID := from.ClusterMyID(ctx).Val(), to.ClusterMyID(ctx).Val()
	err := errors.Join(to.Do(ctx, "cluster", "setslot", slot, "importing", fromID).Err(), from.Do(ctx, "cluster", "setslot", slot, "migrating", toID).Err())
	host, port, _ := net.SplitHostPort(to.Options().Addr)
	for keys := []string{""}; err == nil && len(keys) > 0; {
		if keys = from.ClusterGetKeysInSlot(ctx, slot, 1).Val(); len(keys) > 0 {
			err = from.Do(ctx, "migrate", host, port, keys[0], 0, 5000, "replace").Err()
		}
	}
	for _, node := range []*redis.Client{to, from, c.nodes[(owner+2)%3]} {
		err = errors.Join(err, node.Do(ctx, "cluster", "setslot", slot, "node", toID).Err())
	}
	return err
}

// Sentinel starts a master, a replica and one sentinel.
func Sentinel(t testing.TB) (master *testutil.Server, client func() redis.UniversalClient) {
	ctx := context.Background()
	master = testutil.Redis(t, "--repl-diskless-sync-delay", "0")
	host, port, _ := net.SplitHostPort(master.Addr)
	replica := testutil.Client(t, testutil.Redis(t, "--replicaof", host, port).Addr)
	testutil.Eventually(t, "the replica is in sync", func() bool { return strings.Contains(replica.Info(ctx).Val(), "master_link_status:up") })

	own, config := testutil.FreePort(t), filepath.Join(t.TempDir(), "sentinel.conf")
	cachetest.Check(t, os.WriteFile(config, fmt.Appendf(nil,
		"bind 127.0.0.1\nport %s\nsentinel monitor main %s %s 1\nsentinel down-after-milliseconds main 500\nsentinel failover-timeout main 3000\n", own, host, port), 0o600))
	s := testutil.Start(t, own, "redis-server", config, "--sentinel")
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: s.Addr})
	defer sentinel.Close()
	testutil.Eventually(t, "the sentinel knows the replica", func() bool {
		replicas := sentinel.Replicas(ctx, "main").Val()
		return len(replicas) == 1 && replicas[0]["master-link-status"] == "ok"
	})
	return master, func() redis.UniversalClient {
		return redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{s.Addr}})
	}
}
