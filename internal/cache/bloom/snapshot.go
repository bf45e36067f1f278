package bloom

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

const (
	snapshotFormat sealed.Format = 1

	chunkWords = 32 << 10 // 256 KiB
	// peerWait is how long other instances get to start saving, before this one scans.
	peerWait = 300 * time.Millisecond
)

// Shared connects a filter to the other instances, so that one scan serves the
// fleet. The instance that scans saves a snapshot in Redis, with the position in
// the feed that it had reached. The others load it, and replay the feed from there.
type Shared struct {
	Conn *redisconn.Conn
	// CaughtUp reports whether the feed has been applied up to its present head.
	CaughtUp func() bool
	Position func() stream.ID
	// Replay passes on the keys announced after a position. It fails if some
	// are missing, or if the filter was reset since.
	Replay func(ctx context.Context, from stream.ID, add func(keys []string)) error
	// Suspended reports whether announcements may have been missed, and are being repeated.
	Suspended func() bool
	// AskPeers has the other instances call Want. It reports false if there are none.
	AskPeers func() bool
}

// manifest describes a snapshot that holds every key announced up to Position.
type manifest struct {
	ID        string    `json:"id"`
	Position  stream.ID `json:"position"`
	Capacity  int       `json:"capacity"`
	Count     int64     `json:"count"`
	ScannedAt int64     `json:"scanned_at"`
	Chunks    int       `json:"chunks"`
}

func (f *Filter) chunkKey(m manifest, i int) string {
	return f.cfg.Key + ":" + m.ID + ":" + strconv.Itoa(i)
}

func (f *Filter) get(key string) (string, error) {
	cmd := redisconn.Cmd(1, "get", key)
	if err := f.cfg.Shared.Conn.Aside(0, cmd); err != nil {
		return "", err
	}
	stored, _ := cmd.Text()
	return snapshotFormat.Open(key, stored)
}

func (f *Filter) put(key string, buffer []byte) error {
	life := f.cfg.Every + time.Hour
	return f.cfg.Shared.Conn.Aside(0, redisconn.Cmd(1, "set", key, snapshotFormat.Seal(key, buffer), "px", life.Milliseconds()))
}

func (f *Filter) manifest() (m manifest, ok bool) {
	body, err := f.get(f.cfg.Key)
	return m, err == nil && json.Unmarshal([]byte(body), &m) == nil && m.Capacity > 0
}

func (f *Filter) save(ctx context.Context) {
	if f.cfg.Shared == nil {
		return
	}
	// In this order: a reset at or before the position has then emptied live.
	m := manifest{ID: keytext.Random(), Position: f.cfg.Shared.Position()}
	b := f.complete()
	if b == nil || m.Position == "" {
		return
	}
	m.Capacity, m.Count, m.ScannedAt = b.capacity, b.count.Load(), b.scannedAt
	var err error
	for words := range slices.Chunk(b.bloom.BitSet().Words(), chunkWords) {
		b.mu.RLock()
		buffer, _ := binary.Append(sealed.Start(8*len(words)), binary.LittleEndian, words) // fixed-size data always encodes
		b.mu.RUnlock()
		if err = errors.Join(ctx.Err(), f.put(f.chunkKey(m, m.Chunks), buffer)); err != nil {
			break
		}
		m.Chunks++
	}
	obsolete := m
	if err == nil {
		previous, _ := f.manifest()
		body, _ := json.Marshal(m) // strings and numbers always encode
		if err = f.put(f.cfg.Key, append(sealed.Start(len(body)), body...)); err == nil {
			obsolete = previous
		}
	}
	for i := range obsolete.Chunks {
		_ = f.cfg.Shared.Conn.Do(redisconn.Cmd(1, "expire", f.chunkKey(obsolete, i), 30)) // else their own TTL ends them
	}
	if err != nil && ctx.Err() == nil {
		f.cfg.Logger.Warn("ginshield: filter snapshot not saved; other instances will scan", "error", err)
	}
}

func (f *Filter) load(ctx context.Context, m manifest) error {
	return f.build(m.Capacity, m.ScannedAt, func(b *bits) error {
		b.count.Add(m.Count)
		// The feed first: it is the likelier to fail, and is trimmed while chunks load.
		if err := f.cfg.Shared.Replay(ctx, m.Position, func(keys []string) { b.count.Add(b.add(keys)) }); err != nil {
			return err
		}
		i := 0
		for words := range slices.Chunk(b.bloom.BitSet().Words(), chunkWords) {
			body, err := f.get(f.chunkKey(m, i))
			if err = errors.Join(err, ctx.Err()); err != nil {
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

// snapshotSearch is the state of one attempt to get a filter without a scan.
type snapshotSearch struct {
	rejected string // the last snapshot that did not work
	askedAt  time.Time
}

// shouldScan loads a snapshot if there is a usable one, and reports true only
// when there is none and no other instance is about to save one.
func (f *Filter) shouldScan(ctx context.Context, search *snapshotSearch) bool {
	shared, live := f.cfg.Shared, f.live.Load()
	if !shared.CaughtUp() { // a reset on its way would void the work
		return false
	}
	m, stored := f.manifest()
	if stored {
		f.nextCapacity(m.Capacity) // even a snapshot that is out of date tells the size
	}
	if stored && m.ID != search.rejected && (live == nil || m.ScannedAt > live.scannedAt) {
		if f.load(ctx, m) == nil {
			return false
		}
		search.rejected = m.ID
	}
	if live != nil && (!stored || m.ScannedAt <= live.scannedAt) {
		return true // old or full, and nobody has a newer one
	}
	var saving [1]string
	if shared.Conn.Get([]string{f.cfg.Key + ":saving"}, saving[:]) != nil || saving[0] != "" {
		return false
	}
	if search.askedAt.IsZero() {
		if !shared.AskPeers() {
			return true
		}
		search.askedAt = time.Now()
	}
	return time.Since(search.askedAt) > peerWait
}
