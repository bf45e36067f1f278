package ratelimit

import (
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"
)

// Options configures a Limiter. The zero value is ready to use.
type Options struct {
	// MaxKeys bounds the buckets kept in process. Past that number, the fullest buckets are forgotten first.
	// Default: 1,000,000.
	MaxKeys int

	// Lease lets a busy key take tokens from Redis ahead of need and spend them
	// locally for this long. In any time t a key is then admitted at most
	// burst + rate × (t + Lease), and tokens left unspent are lost.
	// Default: 0, every admission is exact.
	Lease time.Duration

	// OnOutage says how to decide while Redis is unavailable. Default: LimitLocally.
	OnOutage Outage

	// Prefix starts every Redis key. Default: "ginshield".
	Prefix string

	// Budget is the longest wait for a Redis that has stopped answering. Default: 100 ms.
	Budget time.Duration

	// Logger receives changes of state, such as the start and end of an outage. Default: slog.Default().
	Logger *slog.Logger

	// MeterProvider receives metrics. Default: none.
	MeterProvider metric.MeterProvider
}

// Outage says how requests are decided while Redis is unavailable.
type Outage int

const (
	// LimitLocally applies the same limits on each instance alone.
	LimitLocally Outage = iota
	// AllowAll admits every request.
	AllowAll
	// DenyAll refuses every request.
	DenyAll
)
