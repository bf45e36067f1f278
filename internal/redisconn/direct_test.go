package redisconn

import (
	"context"
	"errors"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/testutil"
)

// spy is an argument that notes whether it is written on the goroutine of a test.
type spy struct{ direct *bool }

func (s spy) MarshalBinary() ([]byte, error) {
	*s.direct = strings.Contains(string(debug.Stack()), "testing.tRunner")
	return nil, nil
}

// goesDirectly makes a run of lone calls, and reports whether the last was direct.
func goesDirectly(c *Conn) (direct bool) {
	for range loneRun + 1 {
		_ = c.Do(Cmd(0, "echo", spy{&direct})) // a failure leaves it false
	}
	return direct
}

// directClientOf returns a client of a new server that allows direct calls on this version of go-redis.
func directClientOf(t *testing.T) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: testutil.Redis(t).Addr, ContextTimeoutEnabled: !copiesKeepHooks})
	t.Cleanup(func() { client.Close() })
	return client
}

func connectTo(t *testing.T, client redis.UniversalClient, budget time.Duration) *Conn {
	cfg, _ := Config{Budget: budget, Logger: testutil.Quiet}.Resolve()
	c, err := New(client, cfg, Needs{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

func TestDirectCallOutlivesNoFrozenServerWhateverTheClientsTimeout(t *testing.T) {
	for _, timeout := range []time.Duration{time.Hour, -1} { // the last means none
		server := testutil.Redis(t)
		client := redis.NewClient(&redis.Options{
			Addr: server.Addr, ReadTimeout: timeout, WriteTimeout: timeout, ContextTimeoutEnabled: !copiesKeepHooks,
		})
		defer client.Close()
		c := connectTo(t, client, 0)
		testutil.Eventually(t, "a lone caller sends its own batch", func() bool { return goesDirectly(c) })
		server.Freeze()
		if err := c.Do(Cmd(1, "get", "k")); !errors.Is(err, breaker.ErrDown) || c.Up() {
			t.Errorf("%v, up %v", err, c.Up())
		}
		server.Thaw()
		testutil.Eventually(t, "it does so again", func() bool { return goesDirectly(c) })
	}
}

// countingHook counts pipelines.
type countingHook struct{ count *int }

func (countingHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (countingHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (h countingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if cmds[0].Name() == "echo" {
			*h.count++
		}
		return next(ctx, cmds)
	}
}

func TestHookThatIsAddedLateSeesALoneCallersCommands(t *testing.T) {
	client := directClientOf(t)
	c, seen := connectTo(t, client, testutil.Patient), 0
	if !goesDirectly(c) {
		t.Fatal("a lone caller's batch went to a worker")
	}
	client.AddHook(countingHook{&seen})
	testutil.Eventually(t, "the hook sees them all", func() bool {
		seen = 0
		goesDirectly(c)
		return seen == loneRun+1
	})
}

func TestClientThatACopyCannotStandForIsLeftToTheWorkers(t *testing.T) {
	type wrapped struct{ *redis.Client }
	addr := testutil.Redis(t).Addr
	withoutDeadlines := redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: -2, WriteTimeout: -2})
	defer withoutDeadlines.Close()
	for _, client := range []redis.UniversalClient{wrapped{testutil.Client(t, addr)}, withoutDeadlines} {
		if goesDirectly(connectTo(t, client, testutil.Patient)) {
			t.Errorf("a copy of a %T was used", client)
		}
	}
}

func TestReadsGetTheirOwnValuesWhicheverWayTheyGo(t *testing.T) {
	c := connectTo(t, directClientOf(t), testutil.Patient)
	for _, key := range []string{"a", "b", "c"} {
		if err := c.Do(Cmd(1, "set", key, key)); err != nil {
			t.Fatal(err)
		}
	}
	var readers sync.WaitGroup
	for i, keys := range [][]string{{"a", "b", "a"}, {"b", "c"}, {"c", "a"}, {"b"}, {"c", "b", "a"}} {
		via := c.Background()
		if i == 0 {
			via = c // the one request, which goes directly
		}
		readers.Go(func() {
			for values, n := make([]string, len(keys)), 0; n < 2000; n++ {
				if err := via.Get(keys, values); err != nil || !slices.Equal(values, keys) {
					t.Errorf("%v gave %v, %v", keys, values, err)
					return
				}
			}
		})
	}
	readers.Wait()
}

func TestLoneCallerIsLeftToTheWorkersAfterASlowAnswer(t *testing.T) {
	c := connectTo(t, directClientOf(t), 2*time.Second)
	testutil.Eventually(t, "a lone caller sends its own batch", func() bool { return goesDirectly(c) })
	if err := c.Do(Cmd(1, "blpop", "empty", 0.25)); err != nil {
		t.Fatal(err)
	}
	var direct bool
	if err := c.Do(Cmd(0, "echo", spy{&direct})); err != nil || direct {
		t.Errorf("%v, direct %v", err, direct)
	}
}

func TestCommandForACrowdIsNotSentDirectly(t *testing.T) {
	c := connectTo(t, directClientOf(t), 0)
	testutil.Eventually(t, "a lone caller sends its own batch", func() bool { return goesDirectly(c) })
	(&Shards{whole: c}).NoteSharedCall()
	var direct bool
	if err := c.Do(Cmd(0, "echo", spy{&direct})); err != nil || direct {
		t.Errorf("%v, and direct is %v", err, direct)
	}
}
