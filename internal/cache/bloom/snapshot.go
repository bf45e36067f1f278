package bloom

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/sealed"
)

const (
	chunkWords = feed.ChunkBytes / 8
	// peerWait is how long other instances get to start saving, before this one scans.
	peerWait = 300 * time.Millisecond
)

// Shared connects a filter to the other instances, so that one scan serves the
// fleet. The instance that scans saves a snapshot, and the others load that.
type Shared struct {
	Feed     *feed.Feed
	HasPeers func() bool
}

// header describes the generation in a snapshot.
type header struct {
	Capacity  int   `json:"capacity"`
	Count     int64 `json:"count"`
	ScannedAt int64 `json:"scanned_at"`
}

func (f *Filter) findSnapshot() (s feed.Snapshot, h header, ok bool) {
	s, err := f.cfg.Shared.Feed.Find(f.cfg.Key)
	if err == nil {
		err = json.Unmarshal(s.Header, &h)
	}
	return s, h, err == nil && h.Capacity > 0
}

func (f *Filter) save(ctx context.Context) {
	if f.cfg.Shared == nil {
		return
	}
	// In this order: a reset at or before the position has then emptied live.
	s := feed.Snapshot{Key: f.cfg.Key, Life: f.cfg.Every + time.Hour, Position: f.cfg.Shared.Feed.Position()}
	b := f.live.Load()
	if b == nil || s.Position == "" {
		return
	}
	s.Header, _ = json.Marshal(header{b.capacity, b.count.Load(), b.scannedAt}) // numbers always encode
	if err := f.cfg.Shared.Feed.Save(ctx, s, b.chunks); err != nil && ctx.Err() == nil {
		f.cfg.Logger.Warn("ginshield: filter snapshot not saved; other instances will scan", "error", err)
	}
}

func (b *bits) chunks(yield func([]byte) bool) {
	for words := range slices.Chunk(b.bloom.BitSet().Words(), chunkWords) {
		b.mu.RLock()
		chunk, _ := binary.Append(nil, binary.LittleEndian, words) // fixed-size data always encodes
		b.mu.RUnlock()
		if !yield(chunk) {
			return
		}
	}
}

func (f *Filter) load(ctx context.Context, s feed.Snapshot, h header) error {
	return f.build(h.Capacity, h.ScannedAt, func(b *bits) error {
		b.count.Add(h.Count)
		// The feed first: it is the likelier to fail, and is trimmed while chunks load.
		if err := f.replay(ctx, s, b); err != nil {
			return err
		}
		i := 0
		for words := range slices.Chunk(b.bloom.BitSet().Words(), chunkWords) {
			body, err := f.cfg.Shared.Feed.Chunk(s, i)
			err = errors.Join(err, ctx.Err())
			if err != nil {
				return err
			}
			if len(body) != 8*len(words) {
				return sealed.ErrCorrupt
			}
			b.mu.Lock()
			for at := range words {
				words[at] |= binary.LittleEndian.Uint64([]byte(body[8*at : 8*at+8]))
			}
			b.mu.Unlock()
			i++
		}
		return nil
	})
}

// replay adds the keys that have been announced since a snapshot. It fails if some are not known.
func (f *Filter) replay(ctx context.Context, s feed.Snapshot, b *bits) error {
	var reset error
	err := f.cfg.Shared.Feed.Replay(ctx, s.Position, func(_ depend.Position, e feed.Event) {
		added, isAdded := e.(feed.Added)
		_, isReset := e.(feed.Reset)
		isOwn := isAdded && added.Filter == f.cfg.Name
		if isReset || isOwn && added.Unknown {
			reset = errReset
		} else if isOwn {
			b.count.Add(b.add(added.Keys))
		}
	})
	return errors.Join(err, reset)
}

// snapshotSearch is the state of one attempt to get a filter without a scan.
type snapshotSearch struct {
	rejected string // the last snapshot that did not work
	askedAt  time.Time
}

// shouldScan loads a snapshot if there is a usable one, and reports true only
// when there is none and no other instance is about to save one.
func (f *Filter) shouldScan(ctx context.Context, search *snapshotSearch) bool {
	shared, live := f.cfg.Shared, f.live.Load()
	if !shared.Feed.CatchUp() { // a reset on its way would void the work
		return false
	}
	s, h, stored := f.findSnapshot()
	if stored {
		f.nextCapacity(h.Capacity) // even a snapshot that is out of date tells the size
	}
	if stored && s.ID != search.rejected && (live == nil || h.ScannedAt > live.scannedAt) {
		if f.load(ctx, s, h) == nil {
			return false
		}
		search.rejected = s.ID
	}
	if live != nil && (!stored || h.ScannedAt <= live.scannedAt) {
		return true // old or full, and nobody has a newer one
	}
	var saving [1]string
	if f.cfg.Locks.Read([]string{f.cfg.Key + ":saving"}, saving[:]) != nil || saving[0] != "" {
		return false
	}
	if search.askedAt.IsZero() {
		if !shared.HasPeers() || shared.Feed.Send(feed.WantSnapshot{Filter: f.cfg.Name}) != nil {
			return true
		}
		search.askedAt = time.Now()
	}
	return time.Since(search.askedAt) > peerWait
}
