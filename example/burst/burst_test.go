package burst

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func named(t *testing.T, name string) Burst {
	t.Helper()
	all := All()
	i := slices.IndexFunc(all, func(b Burst) bool { return b.Name == name })
	if i < 0 {
		t.Fatalf("there is no burst %q", name)
	}
	return all[i]
}

func ignoreProgress(float64) {}

func answerAtOnce(context.Context, netip.Addr, string) (int, error) { return http.StatusOK, nil }

func neverAnswer(ctx context.Context, _ netip.Addr, _ string) (int, error) {
	<-ctx.Done()
	return 0, ctx.Err()
}

func TestRunSpreadsItsRequestsOverLengthAndReportsEachWave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var shares []float64
		began := time.Now()
		result := named(t, "hot").Run(t.Context(), answerAtOnce, func(done float64) { shares = append(shares, done) })
		if took := time.Since(began); took != Length || result != (Result{Requests: Requests}) {
			t.Errorf("got %+v in %v", result, took)
		}
		if len(shares) != waves || !slices.IsSorted(shares) || shares[waves-1] != 1 {
			t.Errorf("the progress was %v", shares)
		}
	})
}

func TestResultTellsRefusalsFromFailures(t *testing.T) {
	for _, c := range []struct {
		status int
		err    error
		want   Result
	}{
		{http.StatusOK, nil, Result{Requests: 1}},
		{http.StatusNotFound, nil, Result{Requests: 1}},
		{http.StatusForbidden, nil, Result{Requests: 1, Refused: 1}},
		{http.StatusTooManyRequests, nil, Result{Requests: 1, Refused: 1}},
		{http.StatusServiceUnavailable, nil, Result{Requests: 1, Refused: 1}},
		{http.StatusInternalServerError, nil, Result{Requests: 1, Failed: 1}},
		{http.StatusServiceUnavailable, errors.New("too late"), Result{Requests: 1, Failed: 1}},
	} {
		var got Result
		got.count(c.status, c.err)
		if got != c.want {
			t.Errorf("status %d and error %v: got %+v, want %+v", c.status, c.err, got, c.want)
		}
	}
}

func TestP99LeavesOutTheSlowestRequestInAHundred(t *testing.T) {
	const slow = 50 * time.Millisecond
	for slowRequests, want := range map[int64]time.Duration{Requests/100 - 1: 0, Requests/100 + 1: slow} {
		synctest.Test(t, func(t *testing.T) {
			var sent atomic.Int64
			send := func(context.Context, netip.Addr, string) (int, error) {
				if sent.Add(1) <= slowRequests {
					time.Sleep(slow)
				}
				return http.StatusOK, nil
			}
			if got := named(t, "hot").Run(t.Context(), send, ignoreProgress).P99; got != want {
				t.Errorf("with %d slow requests: got %v, want %v", slowRequests, got, want)
			}
		})
	}
}

func TestOnlyTheFloodHasOneClientAndAllClientsAreBenchmarkAddresses(t *testing.T) {
	benchmarks := netip.MustParsePrefix("198.18.0.0/15")
	for _, b := range All() {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex // guards clients
			clients := map[netip.Addr]bool{}
			b.Run(t.Context(), func(_ context.Context, client netip.Addr, _ string) (int, error) {
				mu.Lock()
				defer mu.Unlock()
				clients[client] = true
				return http.StatusOK, nil
			}, ignoreProgress)

			if (len(clients) == 1) != (b.Name == "flood") {
				t.Errorf("%s has %d clients", b.Name, len(clients))
			}
			for client := range clients {
				if !benchmarks.Contains(client) {
					t.Fatalf("%s has the client %v", b.Name, client)
				}
			}
		})
	}
}

func TestCrowdKeepsComingAndEachClientGivesUpAtTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := named(t, "crowd").Run(t.Context(), neverAnswer, ignoreProgress)
		if want := (Result{Requests: Requests, Failed: Requests, P99: Deadline}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestBurstAgainstAFrozenShopSendsOneWaveAndEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got := named(t, "hot").Run(t.Context(), neverAnswer, ignoreProgress)
		if want := (Result{Requests: requestsEach, Failed: requestsEach, P99: 5 * Length}); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestWarmIDsCountFromOne(t *testing.T) {
	if got := (Burst{Warm: 3}).WarmIDs(); !slices.Equal(got, []int64{1, 2, 3}) {
		t.Errorf("got %v", got)
	}
}
