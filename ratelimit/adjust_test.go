package ratelimit

import (
	"context"
	"errors"
	"math"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
)

func must(d Decision, err error) Decision {
	if err != nil {
		panic(err)
	}
	return d
}

func TestPeekChargeAndRefund(t *testing.T) {
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		l, limit := open(t, rdb, Options{}), PerDay(24)
		peek := func(ctx context.Context, key string, limit Limit, _ int) (Decision, error) {
			return l.Peek(ctx, key, limit)
		}
		for i, step := range []struct {
			call                          func(context.Context, string, Limit, int) (Decision, error)
			tokens, remaining, retryHours int
		}{
			{peek, 0, 24, 0},
			{l.Refund, 5, 24, 0},
			{l.AllowN, 24, 0, 0},
			{l.AllowN, 1, 0, 1},
			{peek, 0, 0, 1},
			{l.Refund, 2, 2, 0},
			{l.AllowN, 1, 1, 0}, // although a refusal was cached
			{l.Charge, 4, 0, 4},
			{l.AllowN, 1, 0, 4},
			{l.Refund, 3, 0, 1},
			{l.Charge, math.MaxInt, 0, 10*365*24 - 23},
			{l.Refund, math.MaxInt, 24, 0},
			{l.AllowN, 1, 23, 0},
		} {
			d := must(step.call(t.Context(), "k", limit, step.tokens))
			retryIsRight := d.RetryAfter.Round(time.Hour) == time.Duration(step.retryHours)*time.Hour
			if d.Remaining != step.remaining || !retryIsRight || d.Allowed != (step.retryHours == 0) {
				t.Errorf("step %d: got %+v", i, d)
			}
		}
		if _, err := l.Refund(t.Context(), "k", limit, -1); !errors.Is(err, ErrCost) {
			t.Errorf("a negative refund: %v", err)
		}
	})
}

func TestCarry(t *testing.T) {
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		l := open(t, rdb, Options{})
		for i, c := range []struct {
			spent     int
			from, to  Limit
			remaining int
			retry     time.Duration
		}{
			{10, PerDay(10), PerDay(8), 0, 9 * time.Hour},
			{5, PerDay(10), PerDay(8), 3, 0},
			{10, PerDay(10), PerDay(17), 7, 0},
			{10, PerHour(10), PerDay(100), 90, 0},
			{48, PerDay(100), PerHour(10), 8, 0},
			{50_000, PerDay(100_000), PerDay(24), 0, 13 * time.Hour},
			{0, PerDay(10), PerDay(8), 8, 0},
		} {
			key := strconv.Itoa(i)
			must(l.Charge(t.Context(), key, c.from, c.spent))
			must(l.Carry(t.Context(), key, c.from, c.to, 0))
			d := must(l.Carry(t.Context(), key, c.from, c.to, 0))
			if d.Remaining != c.remaining || d.RetryAfter.Round(time.Hour) != c.retry {
				t.Errorf("%d of %v, to %v: got %+v", c.spent, c.from, c.to, d)
			}
		}
	})
}

func TestDebtEndsALease(t *testing.T) {
	l, limit := open(t, testutil.Client(t, testutil.Redis(t).Addr), Options{Lease: time.Hour}), PerHour(1000)
	for range 3 {
		take(t, l, "k", limit, 1)
	}
	must(l.Charge(t.Context(), "k", limit, 2000))
	if take(t, l, "k", limit, 1).Allowed {
		t.Error("admitted in debt")
	}
}

func TestRefundInAnOutageGoesToTheLocalBucket(t *testing.T) {
	server := testutil.Redis(t)
	l, limit := open(t, testutil.Client(t, server.Addr), Options{}), PerDay(5)
	server.Kill()
	take(t, l, "k", limit, 5)
	if d := must(l.Refund(t.Context(), "k", limit, 2)); !d.Degraded || d.Remaining != 2 {
		t.Errorf("got %+v", d)
	}
}
