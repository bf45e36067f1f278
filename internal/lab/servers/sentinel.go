package servers

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const masterName = "main"

// Sentinel is a master, its replica, and one sentinel that watches them.
type Sentinel struct {
	Addr            string
	Master, Replica Node
	t               testing.TB
	admin           *redis.SentinelClient
}

// NewSentinel starts the three servers. The sentinel fails over when the master has been silent for downAfter.
func NewSentinel(t testing.TB, downAfter time.Duration) *Sentinel {
	s := &Sentinel{t: t, Master: newNode(t, testutil.FreePort(t)), Replica: newNode(t, testutil.FreePort(t))}
	s.Replicate()

	host, port, _ := net.SplitHostPort(s.Master.Addr)
	own, config := testutil.FreePort(t), filepath.Join(t.TempDir(), "sentinel.conf")
	cachetest.Check(t, os.WriteFile(config, fmt.Appendf(nil, `bind 127.0.0.1
port %[1]s
sentinel monitor %[2]s %[3]s %[4]s 1
sentinel down-after-milliseconds %[2]s %[5]d
sentinel failover-timeout %[2]s 10000
`, own, masterName, host, port, downAfter.Milliseconds()), 0o600))
	s.Addr = testutil.Start(t, own, "redis-server", config, "--sentinel").Addr
	s.admin = redis.NewSentinelClient(&redis.Options{Addr: s.Addr})
	t.Cleanup(func() { s.admin.Close() })
	testutil.Eventually(t, "the sentinel knows the replica", func() bool {
		replicas := s.admin.Replicas(context.Background(), masterName).Val()
		return len(replicas) == 1 && replicas[0]["master-link-status"] == "ok"
	})
	return s
}

// FailoverOptions returns the default options of a client that finds its master through the sentinel at addr.
func FailoverOptions(addr string) *redis.FailoverOptions {
	return &redis.FailoverOptions{MasterName: masterName, SentinelAddrs: []string{addr}}
}

// Replicate has the replica follow the master, and waits until it is in sync. A restart makes it forget its master.
func (s *Sentinel) Replicate() {
	host, port, _ := net.SplitHostPort(s.Master.Addr)
	testutil.Eventually(s.t, "the replica has loaded its data", func() bool {
		return s.Replica.Admin.Do(context.Background(), "replicaof", host, port).Err() == nil
	})
	s.Replica.awaitSync(s.t)
}

// FailOver promotes the replica, whether or not the master runs, and swaps the two.
func (s *Sentinel) FailOver() {
	ctx := context.Background()
	testutil.Eventually(s.t, "the failover starts", func() bool {
		return s.admin.Failover(ctx, masterName).Err() == nil
	})
	testutil.Eventually(s.t, "the failover ends", func() bool {
		master := s.admin.Master(ctx, masterName).Val()
		return net.JoinHostPort(master["ip"], master["port"]) == s.Replica.Addr
	})
	s.Master, s.Replica = s.Replica, s.Master
}
