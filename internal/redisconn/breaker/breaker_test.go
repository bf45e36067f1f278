package breaker

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/testutil"
)

const budget = 100 * time.Millisecond

// server is a fake that answers a ping after one round trip, and Connect after five.
type server struct {
	*Breaker
	log       testutil.Log
	roundTrip atomic.Int64
}

func (s *server) answer(ctx context.Context, trips int64) error {
	select {
	case <-time.After(time.Duration(trips * s.roundTrip.Load())):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *server) moveTo(roundTrip time.Duration) { s.roundTrip.Store(int64(roundTrip)) }

func withServer(t *testing.T, roundTrip time.Duration, test func(t *testing.T, s *server)) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{}
		s.moveTo(roundTrip)
		s.Breaker = New(Config{
			Budget: budget, Logger: s.log.Logger(),
			Connect:     func(ctx context.Context) error { return s.answer(ctx, 5) },
			IsPermanent: func(error) bool { return false },
			Ping:        func(ctx context.Context) error { return s.answer(ctx, 1) },
		})
		if err := s.Start(); err != nil {
			t.Fatal(err)
		}
		defer s.Close()
		test(t, s)
	})
}

func (s *server) want(t *testing.T, when string, up, reachable bool) {
	t.Helper()
	if s.Up() != up || s.Reachable() != reachable || s.Status().Degraded == up {
		t.Errorf("%s: up %v, reachable %v, %+v", when, s.Up(), s.Reachable(), s.Status())
	}
}

var errBroken = errors.New("broken")

func TestTimeToConnectDoesNotCount(t *testing.T) {
	withServer(t, 60*time.Millisecond, func(t *testing.T, s *server) {
		s.want(t, "at the start", true, true)
		s.Trip(errBroken)
		s.want(t, "after a failure", false, false)
		time.Sleep(400 * time.Millisecond)
		s.want(t, "six round trips later", true, true)
		if outages, up := (Group{s.Breaker}).Health(); outages != 1 || !up || s.Status().Errors != 1 {
			t.Errorf("%d outages, up %v, %+v", outages, up, s.Status())
		}
	})
}

func TestSlowServerServesBackgroundWorkOnly(t *testing.T) {
	for _, roundTrip := range []time.Duration{
		80 * time.Millisecond, 95 * time.Millisecond, 150 * time.Millisecond, 400 * time.Millisecond,
	} {
		withServer(t, roundTrip, func(t *testing.T, s *server) {
			time.Sleep(time.Minute)
			s.want(t, "while it is far", false, true)
			if s.Outages() != 1 || s.log.Count("budget=100ms") != 1 || s.log.Count("\n") != 2 {
				t.Errorf("%d outages, and the log:\n%s", s.Outages(), &s.log)
			}
			s.moveTo(time.Millisecond)
			time.Sleep(slowTrial / 2)
			s.want(t, "on trial", false, true)
			time.Sleep(slowTrial)
			s.want(t, "near again", true, true)
		})
	}
}

func TestShortStallOpensNoSlowPeriod(t *testing.T) {
	withServer(t, 0, func(t *testing.T, s *server) {
		s.moveTo(budget)
		s.Trip(errBroken)
		time.Sleep(slowAfter)
		s.want(t, "in the stall", false, false)
		s.moveTo(0)
		time.Sleep(3 * probeEvery)
		s.want(t, "after it", true, true)
	})
}

func TestServerThatPassesProbesAndFailsRequestsIsSeldomTried(t *testing.T) {
	withServer(t, 0, func(t *testing.T, s *server) {
		tried := 0
		for range 600 {
			if s.Up() {
				tried++
				s.Trip(errBroken)
			}
			time.Sleep(100 * time.Millisecond)
		}
		if tried < 10 || tried > 25 {
			t.Errorf("tried %d times in a minute", tried)
		}
	})
}

func TestLongTrialDoesNotHoldBackgroundWorkBack(t *testing.T) {
	withServer(t, 0, func(t *testing.T, s *server) {
		s.flaps.Store(10)
		s.Trip(errBroken)
		time.Sleep(slowAfter + probeEvery)
		s.want(t, "on trial", false, true)
		time.Sleep(longestTrial)
		s.want(t, "after it", true, true)
		if s.log.Count("too slow") > 0 {
			t.Errorf("the log:\n%s", &s.log)
		}
	})
}

func TestErrorOfAnEarlierPeriodDoesNotTrip(t *testing.T) {
	withServer(t, 0, func(t *testing.T, s *server) {
		s.Trip(ErrDown)
		s.want(t, "afterwards", true, true)
	})
}

func TestRefusalsDegradeAndAreLoggedOnce(t *testing.T) {
	withServer(t, 0, func(t *testing.T, s *server) {
		for range 100 {
			s.Refused(errBroken)
			time.Sleep(time.Second)
		}
		if status := s.Status(); status != (Status{true, 100}) || !s.Up() || s.log.Count("cause=broken") != 1 {
			t.Errorf("%+v, and the log:\n%s", status, &s.log)
		}
		time.Sleep(degradedFor)
		s.want(t, "when they have stopped", true, true)
	})
}
