package bloom

import (
	"context"
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
)

const (
	retryEvery = 25 * time.Millisecond
	// After a scan, no instance starts another for cooldownFactor times as long, and minCooldown at least.
	cooldownFactor = 4
	minCooldown    = time.Second
)

// ErrRefused is wrapped by the error of a Scan whose column cannot have a filter, at least for now.
var ErrRefused = errors.New("the column cannot be followed")

var errReset = errors.New("keys were missed during the build")

// Run builds the filter, and rebuilds it when it is reset, full or old, until ctx ends.
func (f *Filter) Run(ctx context.Context) {
	var search snapshotSearch
	var nextScan time.Time
	for ctx.Err() == nil {
		if f.wanted.Swap(false) {
			store.Exclusively(f.cfg.Locks, f.cfg.Key+":saving", func() time.Duration { f.save(ctx); return 0 })
		}
		wait := f.untilDue()
		if wait <= 0 {
			if f.cfg.Ready() && (f.cfg.Shared == nil || f.shouldScan(ctx, &search)) && time.Now().After(nextScan) {
				store.Exclusively(f.cfg.Locks, f.cfg.Key+":scanning", func() time.Duration {
					cooldown := f.scan(ctx)
					nextScan = time.Now().Add(cooldown)
					return cooldown
				})
			}
			wait = f.untilDue()
			if wait > 0 {
				search = snapshotSearch{}
			}
		}
		// While it is due, a wake-up would only make it try faster.
		wake := f.wake
		if wait <= 0 {
			wake, wait = nil, retryEvery
		}
		select {
		case <-ctx.Done():
		case <-wake:
		case <-time.After(wait):
		}
	}
}

func (f *Filter) untilDue() time.Duration {
	b := f.live.Load()
	if b == nil || b.full() {
		return 0
	}
	return time.Until(time.UnixMicro(b.scannedAt).Add(f.cfg.Every))
}

func (f *Filter) scan(ctx context.Context) (cooldown time.Duration) {
	began := time.Now()
	f.scans.Add(1)
	err := f.build(f.nextCapacity(f.cfg.Keys), began.UnixMicro(), func(b *bits) error {
		return f.cfg.Scan(ctx, func(keys []string) {
			b.add(keys)
			b.count.Add(int64(len(keys))) // a crowded filter takes new keys for known ones
		})
	})
	took := time.Since(began)
	wasRefused := f.refused.Swap(errors.Is(err, ErrRefused))
	switch {
	case errors.Is(err, ErrRefused):
		if !wasRefused {
			f.cfg.Logger.Warn("ginshield: filter not built; it lets every key through", "error", err)
		}
		return minCooldown
	case err == nil:
		f.cfg.Logger.Info("ginshield: filter built", "keys", f.Stats().Keys, "took", took.Round(time.Millisecond))
		f.save(ctx)
	case ctx.Err() == nil && !errors.Is(err, errReset):
		f.cfg.Logger.Warn("ginshield: filter scan failed; it lets every key through", "error", err)
		return 5 * minCooldown
	}
	return max(minCooldown, cooldownFactor*took)
}
