package redisconn

import (
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
	"github.com/ginshield/ginshield/internal/testutil"
)

func withConn(t *testing.T, test func(t *testing.T, c *Conn, link *testutil.Link)) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		cfg, _ := Config{Logger: testutil.Quiet}.Resolve()
		c, err := New(link.Client, cfg, Needs{})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		test(t, c, link)
	})
}

func TestFrozenServerCostsOneBudgetAndThenNothing(t *testing.T) {
	withConn(t, func(t *testing.T, c *Conn, link *testutil.Link) {
		incr := func() {
			if err := c.Do(Cmd(1, "incr", "n")); !errors.Is(err, breaker.ErrDown) {
				t.Errorf("got %v", err)
			}
		}
		goesDirectly(c) // so that the first is a direct call, where go-redis allows that beside the link's hook
		link.CheckBudget(t, incr, incr)
		// The command that was given up on ran once at most, and the later ones were never sent.
		values := []string{""}
		if err := c.Get([]string{"n"}, values); err != nil || values[0] > "1" {
			t.Errorf("n is %q, %v", values[0], err)
		}
	})
}

func TestCallersThatWaitShareAPipeline(t *testing.T) {
	withConn(t, func(t *testing.T, c *Conn, link *testutil.Link) {
		trips := link.RoundTrips(func() {
			thaw := link.Freeze()
			var callers sync.WaitGroup
			for i := range 100 {
				callers.Go(func() {
					echo := Cmd(0, "echo", i)
					if err := c.Do(echo); err != nil || echo.Val() != strconv.Itoa(i) {
						t.Errorf("caller %d got %v, %v", i, echo.Val(), err)
					}
				})
				synctest.Wait()
			}
			thaw()
			callers.Wait()
		})
		if trips != workers+1 { // the first callers go out alone, and all the rest together
			t.Errorf("%d round trips", trips)
		}
	})
}

func TestScriptThatTheServerForgotRunsOnce(t *testing.T) {
	withConn(t, func(t *testing.T, c *Conn, link *testutil.Link) {
		script := NewScript("return redis.call('INCR', KEYS[1])")
		for want := range int64(3) {
			cmd := script.Cmd([]string{"n"})
			flushErr := link.Client.ScriptFlush(t.Context()).Err()
			runErr := c.Run(script, cmd)
			if err := errors.Join(flushErr, runErr); err != nil || cmd.Val() != want+1 {
				t.Errorf("got %v, %v", cmd.Val(), err)
			}
		}
	})
}

func TestErrorOfOneCommandDoesNotTrip(t *testing.T) {
	withConn(t, func(t *testing.T, c *Conn, _ *testutil.Link) {
		if err := c.Do(Cmd(1, "set", "k", "text"), Cmd(1, "incr", "k")); err == nil || !c.Up() {
			t.Errorf("%v, up %v", err, c.Up())
		}
	})
}

func TestClientsThatCannotKeepTheGuaranteesAreRefused(t *testing.T) {
	for cause, client := range map[string]redis.UniversalClient{
		"Ring":          redis.NewRing(&redis.RingOptions{}),
		"replicas":      redis.NewClusterClient(&redis.ClusterOptions{ReadOnly: true}),
		"PoolSize is 3": redis.NewClient(&redis.Options{PoolSize: 3}),
	} {
		if err := checkClient(client); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("want %q, got %v", cause, err)
		}
		client.Close()
	}
}

func TestSlotThatGoesOnMovingHoldsACallForAboutASecond(t *testing.T) {
	const roundTrip = 30 * time.Millisecond
	withConn(t, func(t *testing.T, c *Conn, link *testutil.Link) {
		script := NewScript("return redis.error_reply('TRYAGAIN Multiple keys request during rehashing of slot')")
		link.Delay(roundTrip)
		began := time.Now()
		err := c.Run(script, script.Cmd([]string{"k"}))
		waited := time.Since(began)
		if !errors.Is(err, breaker.ErrDown) || waited < time.Second || waited > time.Second+3*roundTrip {
			t.Errorf("%v after %v", err, waited)
		}
	})
}

func TestNewConnectionToAFarServerDoesNotTrip(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link, admin := connect(), connect()
		link.Delay(60 * time.Millisecond)
		cfg, _ := Config{Logger: testutil.Quiet}.Resolve()
		c, err := New(link.Client, cfg, Needs{})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		admin.Client.ClientKillByFilter(t.Context(), "type", "normal")
		began := time.Now()
		if err := c.Do(Cmd(1, "get", "k")); err != nil || time.Since(began) <= cfg.Budget {
			t.Errorf("%v after %v, want an answer after more than the budget", err, time.Since(began))
		}
		link.Delay(0)
		down := func() { _ = c.Do(Cmd(1, "get", "k")) }
		link.CheckBudget(t, down, down) // on a connection that is open
	})
}

// slowDial makes opening a connection take some time.
type slowDial struct{ takes time.Duration }

func (s slowDial) DialHook(next redis.DialHook) redis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		time.Sleep(s.takes)
		return next(ctx, network, addr)
	}
}

func (slowDial) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (slowDial) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func TestConnectionThatIsOpenedWhileAnotherIsDoesNotTrip(t *testing.T) {
	// The watchdog makes a check during the first dial, and the second call comes just after that.
	const roundTrip, dial, apart = 50 * time.Millisecond, 20 * time.Millisecond, 65 * time.Millisecond
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link, admin := connect(), connect()
		link.Delay(roundTrip)
		cfg, _ := Config{Logger: testutil.Quiet}.Resolve()
		c, err := New(link.Client, cfg, Needs{})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		admin.Client.ClientKillByFilter(t.Context(), "type", "normal")
		link.Client.AddHook(slowDial{dial})
		var calls sync.WaitGroup
		for range workers {
			calls.Go(func() {
				if err := c.Do(Cmd(1, "get", "k")); err != nil {
					t.Error(err)
				}
			})
			time.Sleep(apart)
		}
		calls.Wait()
	})
}

func TestWrongPasswordThatShowsAfterStartUpIsNamed(t *testing.T) {
	server, log := testutil.Redis(t, "--requirepass", "right"), &testutil.Log{}
	server.Kill()
	client := redis.NewClient(&redis.Options{Addr: server.Addr, Password: "wrong"})
	defer client.Close()
	cfg, _ := Config{Logger: log.Logger()}.Resolve()
	c, err := New(client, cfg, Needs{})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	server.Restart()
	testutil.Eventually(t, "the server's words are logged", func() bool { return log.Count("WRONGPASS") == 1 })
}

// A call that went out before its period began could fail with no period to end. The breaker would
// then be up, with a dead queue.
func TestQueueIsClosedUntilItsPeriodBegins(t *testing.T) {
	withConn(t, func(t *testing.T, c *Conn, _ *testutil.Link) {
		present := c.queue.Swap(&queue{period: &breaker.Period{}})
		defer c.queue.Store(present)
		if _, err := c.openQueue(); !errors.Is(err, breaker.ErrDown) {
			t.Errorf("got %v", err)
		}
	})
}

// hiddenRing stands for a proxy that shards: it sends a script to the server of its first key.
type hiddenRing struct{ redis.UniversalClient }

func TestOnlyOneServerLetsAScriptReachAnyKey(t *testing.T) {
	first, second := testutil.Redis(t).Addr, testutil.Redis(t).Addr
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"first": first, "second": second}})
	defer ring.Close()
	cfg, _ := Config{Logger: testutil.Quiet, Budget: testutil.Patient}.Resolve()
	for want, client := range map[bool]redis.UniversalClient{true: testutil.Client(t, first), false: hiddenRing{ring}} {
		shards, err := NewShards(client, cfg, Needs{Commands: "SET", AsksIfOneServer: true})
		if err != nil {
			t.Fatal(err)
		}
		if shards.AllDown() || shards.IsOneServer() != want {
			t.Errorf("%T: down is %v, and one server %v", client, shards.AllDown(), shards.IsOneServer())
		}
		shards.Close()
	}
}
