package override

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/ratelimit"
)

var hourly = []ratelimit.Limit{ratelimit.PerHour(1)}

// applied returns user 1's override and inherited limits.
func applied(s *Set) string { return fmt.Sprint(s.Of("api").Apply("user:1")) }

// released is a set as release 399d22c stores it: an override for everyone, and one of user 1 that has been removed.
const released = "1 7\n" + `[{"rule":"api","limits":["1/h"],"since":"1999-01-01T00:00:00Z"},` +
	`{"rule":"api","caller":"user:1","since":"2000-01-01T00:00:00Z",` +
	`"past":[{"limit":"5/d burst 10","ended":"2000-01-01T00:00:00Z"}]}]`

func TestFormat1NamesItsBucketsUntilTheyAreFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // whose clock starts in 2000
		s, err := decode(released)
		if err != nil {
			t.Fatal(err)
		}
		expect := func(after time.Duration, want string) {
			t.Helper()
			time.Sleep(after)
			if applied(s) != want {
				t.Errorf("got %s, want %s", applied(s), want)
			}
		}
		expect(0, "[1/h] [1/h 5/d burst 10]")
		s = s.with("api", "", nil)
		expect(0, "[] [1/h 5/d burst 10]")
		s = s.with("api", "user:1", hourly)
		expect(2*time.Hour, "[1/h] [5/d burst 10]")
		expect(47*time.Hour, "[1/h] []")
		now := time.Now().Format(time.RFC3339)
		want := `[{"rule":"other","limits":["1/h"],"since":"` + now + `","in_records":true}]`
		stored := s.with("api", "user:1", nil).with("other", "", hourly).encode()
		if !strings.HasSuffix(stored, "\n"+want) {
			t.Errorf("stored %s", stored)
		}
	})
}

func connectTo(t *testing.T, link *testutil.Link) *redisconn.Shards {
	cfg, _ := redisconn.Config{Logger: testutil.Quiet}.Resolve()
	conn, err := redisconn.NewShards(link.Client, cfg, redisconn.Needs{})
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func TestMigrationIsStoredByTheFirstInstance(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		link.Client.Set(t.Context(), "p:overrides", released, 0)
		for _, want := range []string{"[1/h] [1/h]", "[1/h] []"} {
			conn := connectTo(t, link)
			if got := applied(New(conn, "p", testutil.Quiet).Current()); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
			conn.Close()
			time.Sleep(2 * time.Hour)
		}
	})
}

func TestSetIsBounded(t *testing.T) {
	var entries []Entry
	for i := range Max {
		entries = append(entries, Entry{Rule: "api", Caller: strconv.Itoa(i), Limits: hourly})
	}
	table := New(nil, "p", testutil.Quiet)
	table.current.Store(newSet(1, entries))
	if table.Put("api", "another", hourly) == nil || table.Put("api", "0", hourly) != nil {
		t.Error("want an error for a new override only")
	}
	_, _ = table.Remove("api", "0")
	if err := table.Put("api", "another", hourly); err != nil || len(table.Current().entries) != Max {
		t.Errorf("%v; %d entries", err, len(table.Current().entries))
	}
}

func TestBusyInstanceChecksInTheBackgroundAndIdleOneNever(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		conn := connectTo(t, link)
		defer conn.Close()
		table := New(conn, "p", testutil.Quiet)
		link.Delay(10 * time.Millisecond)
		busy := link.RoundTrips(func() {
			for range 1000 {
				time.Sleep(10 * time.Millisecond)
				began := time.Now()
				table.Current()
				if time.Since(began) > 0 {
					t.Fatal("a request waited")
				}
			}
		})
		if idle := link.RoundTrips(func() { time.Sleep(time.Minute) }); busy < 20 || busy > 25 || idle != 0 {
			t.Errorf("%d round trips in 10 busy seconds, and %d while idle", busy, idle)
		}
	})
}
