package faults

import (
	"net/http"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestRedisThatIsFarButWithinTheBudget(t *testing.T) {
	for _, roundTrip := range []time.Duration{30 * time.Millisecond, 60 * time.Millisecond} {
		t.Run(roundTrip.String(), func(t *testing.T) {
			t.Parallel()
			relay := servers.NewRelay(t, testutil.Redis(t).Addr)
			relay.Delay(roundTrip)
			f := survive(t, clientsOf(relay.Addr), conditions{}, func(*fleet) { time.Sleep(4 * phase) })
			f.expectNoLogOf(logTripped, logEmptied)
			for _, a := range f.apps {
				if s := a.ByID.Stats(); s.Hits == 0 || s.MissReasons.Unavailable > 0 {
					t.Errorf("%+v", s)
				}
			}
		})
	}
}

func TestOneInstanceTooFarForTheBudget(t *testing.T) {
	for _, roundTrip := range []time.Duration{95 * time.Millisecond, 150 * time.Millisecond} {
		for database, journal := range map[string]bool{"journal": true, "no journal": false} {
			t.Run(roundTrip.String()+", "+database, func(t *testing.T) {
				t.Parallel()
				s := testutil.Redis(t)
				relay := servers.NewRelay(t, s.Addr)
				relay.Delay(roundTrip)
				f := newFleet(t, firstAndRest(clientsOf(relay.Addr), clientsOf(s.Addr)), journal)
				far, near := f.apps[0], f.apps[1]
				testutil.Eventually(t, "each component names the budget", func() bool {
					return far.log.Count(logSlow) == 3
				})
				near.awaitRecovery(t)

				t.Logf("its writes were heard after %v at most", longestDelay(t, far, near).Round(time.Millisecond))
				far.ban(t, "203.0.113.1")
				testutil.Eventually(t, "its ban spreads", func() bool {
					return near.status("/", "203.0.113.1") == http.StatusForbidden
				})
				if far.degraded() != 3 || far.log.Count(logSlow) != 3 || far.log.Count("budget=100ms") != 3 {
					t.Error("want each component degraded, and one line from each")
				}
				f.expectNoLogOf("server is back", logEmptied)

				relay.Delay(0)
				far.awaitRecovery(t)
			})
		}
	}
}

// longestDelay returns how long a reader goes on serving a cached row after another instance has written it.
func longestDelay(t *testing.T, writer, reader *app) (longest time.Duration) {
	for id := int64(1); id <= 6; id++ {
		stock := reader.stock(id) + 1
		cachetest.Check(t, writer.DB.Model(&cachetest.Item{ID: id}).Update("stock", stock).Error)
		written := time.Now()
		testutil.Eventually(t, "the write is heard", func() bool { return reader.stock(id) == stock })
		longest = max(longest, time.Since(written))
	}
	return longest
}
