package bloom

import (
	"context"
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	retryEvery = 25 * time.Millisecond
	lockLease  = 3 * time.Second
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
	for ctx.Err() == nil {
		if f.wanted.Swap(false) {
			f.locked(f.cfg.Key+":saving", func() time.Duration { f.save(ctx); return 0 })
		}
		wait := f.untilDue()
		if wait <= 0 {
			if f.cfg.Ready() && (f.cfg.Shared == nil || f.shouldScan(ctx, &search)) {
				f.locked(f.cfg.Key+":scanning", func() time.Duration { return f.scan(ctx) })
			}
			if wait = f.untilDue(); wait > 0 {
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

// locked runs work unless another instance holds the lock, and then keeps the
// lock for as long as work says.
func (f *Filter) locked(key string, work func() (cooldown time.Duration)) {
	lock := []store.Op{{Verb: store.Add, Key: key, Value: keytext.Random(), TTL: lockLease}}
	if f.cfg.Locks.Apply(lock) != nil || lock[0].Current != lock[0].Value {
		return
	}
	lock[0].Verb = store.Extend
	stop := store.Renew(lockLease, func() { _ = f.cfg.Locks.Apply(lock) })
	cooldown := work()
	stop()
	if lock[0].Verb, lock[0].TTL = store.Set, cooldown; cooldown == 0 {
		lock[0].Verb = store.Remove
	}
	_ = f.cfg.Locks.Apply(lock) // else it expires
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
