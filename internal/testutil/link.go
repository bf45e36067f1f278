package testutil

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
)

// DefaultBudget is the longest wait for a frozen server that guarantee G8 allows.
const DefaultBudget = 100 * time.Millisecond

// OnSimulatedClock runs a test against a real Redis, on the clock of
// testing/synctest. A call to Redis takes no time on that clock, so a test can
// assert how long something waits exactly, however busy the machine is.
// Each call of connect returns a new client of that Redis.
func OnSimulatedClock(t *testing.T, test func(t *testing.T, connect func() *Link)) {
	addr, now := Redis(t).Addr, time.Now()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(now)) // start in step with Redis's own clock
		var links []*Link
		defer func() {
			// Remove the delays, and let delayed round trips end. Close may wait for a mutex that is held through a
			// round trip, and the simulated clock stands still while a goroutine waits for a mutex.
			for _, l := range links {
				time.Sleep(time.Duration(l.delay.Swap(0)))
			}
		}()
		test(t, func() *Link {
			// The pool is so large that no call waits for a connection, since go-redis reuses the timers for that
			// wait from one simulated clock to the next.
			l := &Link{Client: redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: time.Minute, PoolSize: 1000})}
			l.Client.AddHook(l)
			t.Cleanup(func() { l.Client.Close() })
			links = append(links, l)
			return l
		})
	})
}

// Link is a Redis client under OnSimulatedClock, whose round trips a test can count, delay or freeze.
type Link struct {
	Client *redis.Client
	trips  atomic.Int64
	thawed atomic.Pointer[chan struct{}] // nil unless frozen
	delay  atomic.Int64                  // the time.Duration of a round trip
}

// Delay sets the time that each later round trip takes, including those of a new connection's handshake.
func (l *Link) Delay(roundTrip time.Duration) { l.delay.Store(int64(roundTrip)) }

// Freeze holds every call back until thaw is called.
func (l *Link) Freeze() (thaw func()) {
	synctest.Wait()
	thawed := make(chan struct{})
	l.thawed.Store(&thawed)
	return func() {
		l.thawed.Store(nil)
		close(thawed)
	}
}

// RoundTrips runs work and returns the number of round trips that it caused. Background goroutines add none,
// since their timers do not fire meanwhile.
func (l *Link) RoundTrips(work func()) int64 {
	synctest.Wait()
	before := l.trips.Load()
	work()
	return l.trips.Load() - before
}

// CheckBudget asserts guarantee G8. With Redis frozen, the request first must wait at most the budget, and the
// request later, which is then repeated, must not wait at all. CheckBudget returns a second after it thaws Redis.
func (l *Link) CheckBudget(t *testing.T, first, later func()) {
	t.Helper()
	timed := func(request func()) time.Duration {
		began := time.Now()
		request()
		return time.Since(began)
	}
	thaw := l.Freeze()
	if wait := timed(first); wait == 0 || wait > DefaultBudget {
		t.Errorf("the first request waited %v, want some time up to %v", wait, DefaultBudget)
	}
	for range 10 {
		if wait := timed(later); wait != 0 {
			t.Errorf("a later request waited %v", wait)
		}
		time.Sleep(300 * time.Millisecond)
	}
	thaw()
	time.Sleep(time.Second)
}

// send counts one round trip, and waits for as long as the link is frozen or delayed. It reports false if the
// context's deadline comes first.
func (l *Link) send(ctx context.Context, first redis.Cmder) (inTime bool) {
	if name := first.Name(); name != "hello" && name != "client" { // a new connection's handshake
		l.trips.Add(1)
	}
	var late <-chan time.Time
	if deadline, has := ctx.Deadline(); has {
		late = time.After(time.Until(deadline))
	}
	if thawed := l.thawed.Load(); thawed != nil {
		select {
		case <-*thawed:
		case <-late:
			return false
		}
	}
	if delay := time.Duration(l.delay.Load()); delay > 0 {
		select {
		case <-time.After(delay):
		case <-late:
			return false
		}
	}
	return true
}

// process runs a command or a pipeline over the link. It turns a blocking XREAD into polls, since the simulated
// clock stands still while a goroutine waits on a socket.
func (l *Link) process(ctx context.Context, first redis.Cmder, next func() error) error {
	const pollEvery = 10 * time.Millisecond
	args, deadline := first.Args(), time.Now()
	if at := slices.Index(args, "block"); first.Name() == "xread" && at > 0 {
		deadline = deadline.Add(time.Duration(args[at+1].(int64)) * time.Millisecond)
		args[at], args[at+1] = args[at-2], args[at-1] // overwrite BLOCK with a copy of COUNT
	}
	if !l.send(ctx, first) {
		return os.ErrDeadlineExceeded
	}
	for ; ; time.Sleep(pollEvery) {
		if err := next(); !errors.Is(err, redis.Nil) || !time.Now().Before(deadline) || ctx.Err() != nil {
			return err
		}
	}
}

// ProcessHook implements redis.Hook.
func (l *Link) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		return l.process(ctx, cmd, func() error { return next(ctx, cmd) })
	}
}

// ProcessPipelineHook implements redis.Hook.
func (l *Link) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		return l.process(ctx, cmds[0], func() error { return next(ctx, cmds) })
	}
}

// DialHook implements redis.Hook.
func (*Link) DialHook(next redis.DialHook) redis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := next(context.WithoutCancel(ctx), network, addr)
		if err != nil {
			return nil, err
		}
		return timeless{conn.(*net.TCPConn)}, nil
	}
}

// timeless is a socket that ignores deadlines, since they would run on the real clock.
type timeless struct{ *net.TCPConn }

func (timeless) SetReadDeadline(time.Time) error  { return nil }
func (timeless) SetWriteDeadline(time.Time) error { return nil }
