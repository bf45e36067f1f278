package testutil

import (
	"context"
	"log/slog"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
)

// Patient is a budget that a loaded test machine does not exceed by accident.
const Patient = 10 * time.Second

// Quiet is a logger that drops everything.
var Quiet = slog.New(slog.DiscardHandler)

// Redis starts redis-server from PATH, without persistence unless args ask for it.
func Redis(t testing.TB, args ...string) *Server {
	t.Helper()
	return RedisOn(t, FreePort(t), args...)
}

// RedisOn is Redis on a given port.
func RedisOn(t testing.TB, port string, args ...string) *Server {
	t.Helper()
	return Start(t, port, append([]string{
		Need(t, "redis-server", "redis-server"),
		"--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", t.TempDir(),
	}, args...)...)
}

// AnyRedis returns the address of a real Redis, or of miniredis where none is installed.
func AnyRedis(t testing.TB) string {
	t.Helper()
	if _, err := exec.LookPath("redis-server"); err != nil && os.Getenv("CI") == "" {
		return miniredis.RunT(t).Addr()
	}
	return Redis(t).Addr
}

// Client returns a client with default options, closed with the test.
func Client(t testing.TB, addr string) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { client.Close() })
	return client
}

// ClientGoroutines returns options that make goleak ignore the goroutine with which go-redis redials a dead server.
// That goroutine ends up to a second after its client is closed.
func ClientGoroutines() []goleak.Option {
	return []goleak.Option{goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial")}
}

// Keys lists the keys that match a pattern.
func Keys(t testing.TB, client *redis.Client, pattern string) []string {
	t.Helper()
	keys, err := client.Keys(context.Background(), pattern).Result()
	if err != nil {
		t.Fatal(err)
	}
	return keys
}

// Memcached starts memcached from PATH.
func Memcached(t testing.TB) *Server {
	t.Helper()
	port := FreePort(t)
	command := []string{Need(t, "memcached", "memcached"), "-l", "127.0.0.1", "-p", port, "-U", "0"}
	if os.Geteuid() == 0 {
		command = append(command, "-u", "nobody")
	}
	return Start(t, port, command...)
}
