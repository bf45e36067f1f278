package stream

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
)

func publish(f *Feed, messages ...string) error {
	_, err := f.Publish(messages...)
	return err
}

func newFeed(t *testing.T) (*Feed, *redis.Client) {
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	cfg := redisconn.Config{Prefix: "p", Budget: testutil.Patient, Logger: testutil.Quiet}
	conn, err := redisconn.New(rdb, cfg, redisconn.Needs{Commands: Commands})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	return New(conn, "{p}"), rdb
}

func TestRestartedFeedReusesNoID(t *testing.T) {
	f, rdb := newFeed(t)
	// One script loses the feed many times in each millisecond.
	ids, err := rdb.Eval(t.Context(), Lua+`
local ids = {}
for i = 1, 300 do
  if i % 3 == 0 then redis.call('DEL', KEYS[2]) end
  ids[i] = publish('event')
end
return ids`, f.Keys()).StringSlice()
	if err != nil {
		t.Fatal(err)
	}
	for i := 1; i < len(ids); i++ {
		if ID(ids[i]).Ordinal() <= ID(ids[i-1]).Ordinal() {
			t.Fatalf("%s came after %s", ids[i], ids[i-1])
		}
	}
}

func TestFollowerNoticesEveryGap(t *testing.T) {
	losses := map[string]func(context.Context, *redis.Client, *Feed) error{
		"trimmed": func(ctx context.Context, rdb *redis.Client, f *Feed) error {
			return errors.Join(publish(f, "lost", "kept"), rdb.XTrimMaxLen(ctx, f.stream, 1).Err())
		},
		"stream evicted": func(ctx context.Context, rdb *redis.Client, f *Feed) error {
			return errors.Join(publish(f, "lost"), rdb.Del(ctx, f.stream).Err())
		},
		"flushed": func(ctx context.Context, rdb *redis.Client, _ *Feed) error { return rdb.FlushAll(ctx).Err() },
		"overwritten": func(ctx context.Context, rdb *redis.Client, f *Feed) error {
			return rdb.Set(ctx, f.stream, "x", 0).Err()
		},
	}
	for name, lose := range losses {
		t.Run(name, func(t *testing.T) {
			f, rdb := newFeed(t)
			ctx, heard := t.Context(), ""
			var err error
			apply := func(_ ID, event string) { heard += event + " " }
			reset := func(ID) error {
				heard += "reset "
				return nil
			}
			follower := f.Follow(100*time.Millisecond, apply, reset)
			catchUp := func(event string) {
				for follower.Position() == "" && err == nil {
					err = follower.step(ctx)
				}
				err = errors.Join(err, publish(f, event), follower.step(ctx))
				if err != nil {
					t.Fatal(err)
				}
			}
			catchUp("first")
			from := follower.Position()
			if err := lose(ctx, rdb, f); err != nil {
				t.Fatal(err)
			}
			if err := follower.step(ctx); !errors.Is(err, ErrGap) {
				t.Fatalf("the follower got %v", err)
			}
			follower.advance("", follower.AsOf())
			catchUp("second")
			err = f.Replay(ctx, from, func(ID, string) {})
			if !errors.Is(err, ErrGap) || heard != "reset first reset second " {
				t.Errorf("heard %q; a replay across the gap got %v", heard, err)
			}
		})
	}
}

// silentReads is a go-redis hook that answers no blocking read until it is closed.
type silentReads chan struct{}

func (silentReads) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (silentReads) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (closed silentReads) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if !slices.Contains(cmds[0].Args(), "block") {
			return next(ctx, cmds)
		}
		<-closed
		return redis.Nil
	}
}

func TestLateBlockingReadCountsOnlyIfItMissedAnEvent(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		client, silent := redis.NewClient(connect().Client.Options()), make(silentReads)
		defer client.Close()
		client.AddHook(silent)
		cfg := redisconn.Config{Prefix: "p", Budget: testutil.DefaultBudget, Logger: testutil.Quiet}
		conn, err := redisconn.New(client, cfg, redisconn.Needs{})
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		defer close(silent)
		f := New(conn, "{p}")
		for events := range 2 {
			if err := publish(f, slices.Repeat([]string{"event"}, events)...); err != nil {
				t.Fatal(err)
			}
			got, err := f.read(t.Context(), "0", time.Second)
			if err != nil || len(got) != events || conn.Status().Degraded != (events > 0) {
				t.Errorf("of %d events it read %d, %v; %+v", events, len(got), err, conn.Status())
			}
		}
	})
}
