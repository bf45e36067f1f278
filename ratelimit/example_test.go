package ratelimit_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/ginshield/ginshield/ratelimit"
)

func Example() {
	limiter, err := ratelimit.New(nil, ratelimit.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for range 3 {
		d, _ := limiter.Allow(context.Background(), "mail to ann", ratelimit.PerHour(2))
		fmt.Println(d.Allowed, d.Remaining, d.RetryAfter.Round(time.Minute))
	}
	// Output:
	// true 1 0s
	// true 0 0s
	// false 0 30m0s
}
