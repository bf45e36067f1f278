package bloom

import (
	"context"
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
)

const (
	// retryEvery is the pause between attempts while a build is due.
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
			store.Exclusively(f.cfg.Locks, f.cfg.Key+":saving", func() time.Duration {
				f.save(ctx)
				return 0
			})
		}
		wait := f.untilDue()
		if wait <= 0 {
			mustScan := f.cfg.Ready()
			if mustScan && f.cfg.Shared != nil {
				mustScan = f.trySnapshot(ctx, &search)
			}
			if mustScan && time.Now().After(nextScan) {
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
		// While a build is due, wake-ups are ignored, since they would only make the attempts more frequent.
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

// untilDue returns the time until the next build, which is 0 or less if one is due.
func (f *Filter) untilDue() time.Duration {
	b := f.live.Load()
	if b == nil || b.full() {
		return 0
	}
	return time.Until(time.UnixMicro(b.scannedAt).Add(f.cfg.Every))
}

// scan builds the filter from the database, and saves a snapshot. It returns how long no instance should scan again.
func (f *Filter) scan(ctx context.Context) (cooldown time.Duration) {
	began := time.Now()
	f.scans.Add(1)
	capacity := f.raiseCapacity(f.cfg.Keys)
	err := f.build(capacity, began.UnixMicro(), func(b *generation) error {
		return f.cfg.Scan(ctx, func(keys []string) {
			b.add(keys)
			b.count.Add(int64(len(keys))) // not add's result: an overfull filter mistakes new keys for known ones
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
