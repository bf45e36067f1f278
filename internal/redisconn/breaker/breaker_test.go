package breaker

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const budget = 100 * time.Millisecond

// server answers probes after its delay.
type server struct{ delay atomic.Int64 }

func (s *server) answer(ctx context.Context) error {
	select {
	case <-time.After(time.Duration(s.delay.Load())):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func start(t *testing.T, s *server) *Breaker {
	b := New(Config{Budget: budget, Logger: slog.New(slog.DiscardHandler), Probe: s.answer})
	b.Start()
	t.Cleanup(b.Close)
	return b
}

func TestOneSlowCallTripsAndOnlyAQuickProbeRestores(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s server
		b := start(t, &s)
		call := func(what string, wantErr error, wantWait time.Duration) {
			t.Helper()
			began := time.Now()
			if err := b.Call(budget, s.answer); !errors.Is(err, wantErr) || time.Since(began) != wantWait {
				t.Errorf("%s: %v after %v", what, err, time.Since(began))
			}
		}
		call("healthy", nil, 0)
		s.delay.Store(int64(2 * budget))
		call("the call that trips", ErrDown, budget)
		time.Sleep(time.Minute)
		call("while probes pass, but slowly", ErrDown, 0)
		s.delay.Store(0)
		time.Sleep(probeEvery + time.Millisecond)
		call("recovered", nil, 0)

		group := Group{b, start(t, &s)}
		if outages, up := group.Health(); outages != 1 || !up {
			t.Errorf("%d outages, up %v", outages, up)
		}
	})
}

func TestErrorFromTheServerDoesNotTrip(t *testing.T) {
	b, refusal := start(t, &server{}), errors.New("no such script")
	if err := b.Call(time.Minute, func(context.Context) error { return refusal }); !errors.Is(err, refusal) || !b.Up() {
		t.Errorf("%v, up %v", err, b.Up())
	}
}
