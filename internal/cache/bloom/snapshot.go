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
	// peerWait is how long the other instances get to start saving a snapshot, before this one scans.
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

// save stores a snapshot of the live generation, if there is one and the filter is shared.
func (f *Filter) save(ctx context.Context) {
	if f.cfg.Shared == nil {
		return
	}
	// The position is read before live, so that a reset at or before that position has already emptied live.
	s := feed.Snapshot{Key: f.cfg.Key, Life: f.cfg.Every + time.Hour, Position: f.cfg.Shared.Feed.Position()}
	b := f.live.Load()
	if b == nil || s.Position == "" {
		return
	}
	h := header{Capacity: b.capacity, Count: b.count.Load(), ScannedAt: b.scannedAt}
	s.Header, _ = json.Marshal(h) // numbers always encode
	if err := f.cfg.Shared.Feed.Save(ctx, s, b.chunks); err != nil && ctx.Err() == nil {
		f.cfg.Logger.Warn("ginshield: filter snapshot not saved; other instances will scan", "error", err)
	}
}

func (b *generation) chunks(yield func([]byte) bool) {
	for words := range slices.Chunk(b.bloom.BitSet().Words(), chunkWords) {
		b.mu.RLock()
		chunk, _ := binary.Append(nil, binary.LittleEndian, words) // fixed-size data always encodes
		b.mu.RUnlock()
		if !yield(chunk) {
			return
		}
	}
}

// load builds the filter from a snapshot, and from the keys that have been announced since it was saved.
func (f *Filter) load(ctx context.Context, s feed.Snapshot, h header) error {
	return f.build(h.Capacity, h.ScannedAt, func(b *generation) error {
		b.count.Add(h.Count)
		// The feed is replayed first: that is the likelier step to fail, and the feed is trimmed while chunks load.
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

// replay adds the keys that have been announced since a snapshot. It fails if some of those keys are not known.
func (f *Filter) replay(ctx context.Context, s feed.Snapshot, b *generation) error {
	var reset error
	err := f.cfg.Shared.Feed.Replay(ctx, s.Position, func(_ depend.Position, e feed.Event) {
		added, isAdded := e.(feed.Added)
		_, isReset := e.(feed.Reset)
		isOwn := isAdded && added.Filter == f.cfg.Name
		if isReset || isOwn && added.Unknown {
			reset = errReset
		} else if isOwn {
			newKeys := b.add(added.Keys)
			b.count.Add(newKeys)
		}
	})
	return errors.Join(err, reset)
}

// snapshotSearch is the state of one attempt to get a filter without a scan.
type snapshotSearch struct {
	rejected string    // the ID of the last snapshot that could not be loaded
	askedAt  time.Time // when the other instances were asked for a snapshot
}

// trySnapshot loads a snapshot if there is a usable one, and otherwise may ask the other instances to save one. It
// reports that the caller must scan only when there is no usable snapshot, and no instance is about to save one.
func (f *Filter) trySnapshot(ctx context.Context, search *snapshotSearch) (mustScan bool) {
	shared, live := f.cfg.Shared, f.live.Load()
	if !shared.Feed.CatchUp() { // a reset that is still on its way would discard the build
		return false
	}
	s, h, stored := f.findSnapshot()
	if stored {
		f.raiseCapacity(h.Capacity) // even a snapshot that is out of date tells the size
	}
	isNewer := stored && (live == nil || h.ScannedAt > live.scannedAt)
	if isNewer && s.ID != search.rejected {
		if err := f.load(ctx, s, h); err == nil {
			return false
		}
		search.rejected = s.ID
	}
	if live != nil && !isNewer {
		return true // the live generation is old or full, and nobody has saved a newer one
	}
	var saving [1]string
	if err := f.cfg.Locks.Read([]string{f.cfg.Key + ":saving"}, saving[:]); err != nil || saving[0] != "" {
		return false
	}
	if search.askedAt.IsZero() {
		if !shared.HasPeers() {
			return true
		}
		if err := shared.Feed.Send(feed.WantSnapshot{Filter: f.cfg.Name}); err != nil {
			return true
		}
		search.askedAt = time.Now()
	}
	return time.Since(search.askedAt) > peerWait
}
