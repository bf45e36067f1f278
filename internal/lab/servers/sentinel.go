package servers

import (
	"context"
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
