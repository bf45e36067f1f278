package servers

import (
	"context"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
)

// Node is one Redis server among several.
type Node struct {
	*testutil.Server
	Admin *redis.Client
}

func newNode(t testing.TB, port string, args ...string) Node {
	args = append(args, "--repl-diskless-sync-delay", "0", "--repl-ping-replica-period", "1")
	s := testutil.RedisOn(t, port, args...)
	return Node{s, testutil.Client(t, s.Addr)}
}

// Says reports whether the node's reply to INFO contains text.
func (n Node) Says(text string) bool {
	return strings.Contains(n.Admin.Info(context.Background()).Val(), text)
}

func (n Node) awaitSync(t testing.TB) {
	testutil.Eventually(t, "the replica is in sync", func() bool { return n.Says("master_link_status:up") })
}
