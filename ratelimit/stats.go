package ratelimit

// Stats describes one instance since it started.
type Stats struct {
	Allowed    int64 `json:"allowed"`
	Refused    int64 `json:"refused"`
	Fallbacks  int64 `json:"fallbacks"` // decisions made without Redis
	RedisCalls int64 `json:"redis_calls"`
	Keys       int   `json:"keys"` // buckets, cached refusals and leases held in process

	// Degraded is true while Redis is unavailable or too slow, and for two seconds after Redis has refused a call.
	Degraded bool `json:"degraded"`
	// ServerErrors counts Redis's outages, and the calls that Redis has refused.
	ServerErrors int64 `json:"server_errors"`
}

// Stats returns the current figures.
func (l *Limiter) Stats() Stats { return Stats(l.store.Stats()) }
