package servers

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const (
	slots = 16384
)

// Cluster is a Redis Cluster. Each master has an equal range of the slots, in order.
type Cluster struct {
	Masters, Replicas []Node
	t                 testing.TB
}

// NewCluster starts a Cluster without replicas, and waits until it serves.
func NewCluster(t testing.TB, masters int) *Cluster {
	c := &Cluster{t: t}
	for i := range masters {
		node := c.startNode()
		first, last := i*slots/masters, (i+1)*slots/masters-1
		cachetest.Check(t, node.Admin.ClusterAddSlotsRange(context.Background(), first, last).Err())
		c.Masters = append(c.Masters, node)
	}
	c.AwaitHealth()
	return c
}

// AddReplicas gives each master a replica, which takes over some 2 seconds after the master has gone silent.
func (c *Cluster) AddReplicas() *Cluster {
	ctx := context.Background()
	for range c.Masters {
		c.Replicas = append(c.Replicas, c.startNode())
	}
	for i, replica := range c.Replicas {
		master := c.Masters[i].id()
		testutil.Eventually(c.t, "the replica knows its master", func() bool {
			return replica.Admin.ClusterReplicate(ctx, master).Err() == nil
		})
	}
	for _, node := range c.nodes() {
		cachetest.Check(c.t, node.Admin.ConfigSet(ctx, "cluster-node-timeout", "1000").Err())
	}
	c.AwaitHealth()
	return c
}

func (c *Cluster) nodes() []Node { return slices.Concat(c.Masters, c.Replicas) }

func (c *Cluster) startNode() Node {
	port := testutil.FreePort(c.t)
	node := newNode(c.t, port, "--cluster-enabled", "yes")
	for _, other := range c.nodes() {
		cachetest.Check(c.t, other.Admin.ClusterMeet(context.Background(), "127.0.0.1", port).Err())
	}
	return node
}

func (n Node) id() string { return n.Admin.ClusterMyID(context.Background()).Val() }

// Serves reports whether the node takes the Cluster to be up.
func (n Node) Serves() bool {
	return strings.Contains(n.Admin.ClusterInfo(context.Background()).Val(), "cluster_state:ok")
}

// AwaitHealth waits until every node serves, and lists every replica as in sync.
func (c *Cluster) AwaitHealth() {
	for _, node := range c.nodes() {
		testutil.Eventually(c.t, "the cluster is up", func() bool {
			return node.Serves() &&
				strings.Count(node.Admin.ClusterNodes(context.Background()).Val(), "slave ") == len(c.Replicas)
		})
	}
	for _, replica := range c.Replicas {
		replica.awaitSync(c.t)
	}
}

// AwaitFailover waits until the replica of a silent master has taken over, and swaps the two.
func (c *Cluster) AwaitFailover(master int) {
	c.Masters[master], c.Replicas[master] = c.Replicas[master], c.Masters[master]
	testutil.Eventually(c.t, "the replica takes over", func() bool { return c.Masters[master].Says("role:master") })
	for _, node := range c.Masters {
		testutil.Eventually(c.t, "the cluster is up again", node.Serves)
	}
}

// Addrs lists the masters' addresses.
func (c *Cluster) Addrs() (addrs []string) {
	for _, node := range c.Masters {
		addrs = append(addrs, node.Addr)
	}
	return addrs
}

// Client returns a client with default options.
func (c *Cluster) Client() redis.UniversalClient {
	return redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs()})
}

func (c *Cluster) slotOf(key string) int {
	return int(c.Masters[0].Admin.ClusterKeySlot(context.Background(), key).Val())
}

// MasterOf returns the index in Masters of the master that owned a key's slot when the Cluster started.
func (c *Cluster) MasterOf(key string) int {
	return (len(c.Masters)*(c.slotOf(key)+1) - 1) / slots
}

// MoveSlot migrates the slot of a key to the next master, one key at a time. It calls halfway once the given key has
// moved, while the slot's other keys have not.
func (c *Cluster) MoveSlot(key string, halfway func()) error {
	ctx, slot, owner := context.Background(), c.slotOf(key), c.MasterOf(key)
	from, to := c.Masters[owner], c.Masters[(owner+1)%len(c.Masters)]
	host, port, _ := net.SplitHostPort(to.Addr)
	migrate := func(key string) error {
		return from.Admin.Do(ctx, "migrate", host, port, key, 0, 5000, "replace").Err()
	}
	err := errors.Join(to.Admin.Do(ctx, "cluster", "setslot", slot, "importing", from.id()).Err(),
		from.Admin.Do(ctx, "cluster", "setslot", slot, "migrating", to.id()).Err(), migrate(key))
	halfway()
	for keys := []string{""}; err == nil && len(keys) > 0; {
		keys = from.Admin.ClusterGetKeysInSlot(ctx, slot, 1).Val()
		if len(keys) > 0 {
			err = migrate(keys[0])
		}
	}
	for _, node := range append([]Node{to}, c.Masters...) {
		err = errors.Join(err, node.Admin.Do(ctx, "cluster", "setslot", slot, "node", to.id()).Err())
	}
	return err
}
