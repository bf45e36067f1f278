package servers

import (
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestSilentRelayLosesBytesWithoutClosing(t *testing.T) {
	relay := NewRelay(t, testutil.Redis(t).Addr)
	patient := testutil.Client(t, relay.Addr)
	if err := patient.Ping(t.Context()).Err(); err != nil {
		t.Fatal(err)
	}
	relay.Silent.Store(true)
	hasty := redis.NewClient(&redis.Options{Addr: relay.Addr, ReadTimeout: 50 * time.Millisecond, MaxRetries: -1})
	defer hasty.Close()
	if err := hasty.Ping(t.Context()).Err(); !os.IsTimeout(err) {
		t.Errorf("got %v", err)
	}
}

func TestRelayDelaysEachRoundTrip(t *testing.T) {
	const roundTrip = 30 * time.Millisecond
	relay := NewRelay(t, testutil.Redis(t).Addr)
	client := testutil.Client(t, relay.Addr)
	for _, delay := range []time.Duration{0, roundTrip} {
		relay.Delay(delay)
		began := time.Now()
		if err := client.Ping(t.Context()).Err(); err != nil || time.Since(began) < delay {
			t.Errorf("%v after %v", err, time.Since(began))
		}
	}
}
