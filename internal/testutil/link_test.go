package testutil

import (
	"errors"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func TestOnlyAFrozenLinkAndABlockingReadTakeSimulatedTime(t *testing.T) {
	OnSimulatedClock(t, func(t *testing.T, connect func() *Link) {
		link, began := connect(), time.Now()
		ping := func() {
			if err := link.Client.Ping(t.Context()).Err(); err != nil {
				t.Error(err)
			}
		}
		ping()
		if trips := link.RoundTrips(func() { ping(); ping() }); trips != 2 || time.Since(began) != 0 {
			t.Errorf("%d round trips in %v", trips, time.Since(began))
		}

		time.AfterFunc(time.Hour, link.Freeze())
		ping()
		blocking := &redis.XReadArgs{Streams: []string{"s", "0"}, Count: 1, Block: time.Second}
		err := link.Client.XRead(t.Context(), blocking).Err()
		if !errors.Is(err, redis.Nil) || time.Since(began) != time.Hour+time.Second {
			t.Errorf("%v after %v", err, time.Since(began))
		}
	})
}
