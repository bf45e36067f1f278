package feed

import (
	"context"
	"encoding/json"
	"errors"
	"iter"
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

const (
	// ChunkBytes is the size in which a snapshot is stored, so that no call holds Redis up for long.
	ChunkBytes = 256 << 10

	snapshotFormat sealed.Format = 2
)

// Snapshot describes a copy in Redis of something that the feed keeps current: the log, or a filter.
// Another instance loads its chunks, and replays the feed from its position.
type Snapshot struct {
	Key  string        `json:"-"`
	Life time.Duration `json:"-"`
	// Position is one up to which it has every event.
	Position stream.ID `json:"position"`
	// Header is its owner's.
	Header json.RawMessage `json:"header,omitempty"`

	// Save sets these.
	ID     string `json:"id"`
	Chunks int    `json:"chunks"`
}

func (s Snapshot) chunkKey(i int) string { return s.Key + ":" + s.ID + ":" + strconv.Itoa(i) }

// Save replaces the snapshot under a key.
func (f *Feed) Save(ctx context.Context, s Snapshot, chunks iter.Seq[[]byte]) (err error) {
	s.ID = keytext.Random()
	for chunk := range chunks {
		err = errors.Join(ctx.Err(), f.put(s.chunkKey(s.Chunks), chunk, s.Life))
		if err != nil {
			break
		}
		s.Chunks++
	}
	obsolete := s
	if err == nil {
		previous, _ := f.Find(s.Key)
		description, _ := json.Marshal(s) // strings and numbers always encode
		err = f.put(s.Key, description, s.Life)
		if err == nil {
			obsolete = previous
		}
	}
	for i := range obsolete.Chunks { // an instance may be loading them
		_ = f.conn.Do(redisconn.Cmd(1, "expire", obsolete.chunkKey(i), 5+obsolete.Chunks/20)) // else their own TTL ends them
	}
	return err
}

// Find returns the snapshot under a key.
func (f *Feed) Find(key string) (Snapshot, error) {
	s := Snapshot{Key: key}
	description, err := f.get(key)
	if err == nil {
		err = json.Unmarshal([]byte(description), &s)
	}
	return s, err
}

// Chunk returns one of a snapshot's.
func (f *Feed) Chunk(s Snapshot, i int) (string, error) { return f.get(s.chunkKey(i)) }

func (f *Feed) put(key string, body []byte, life time.Duration) error {
	value := snapshotFormat.Seal(key, append(sealed.Start(len(body)), body...))
	return f.conn.Aside(0, redisconn.Cmd(1, "set", key, value, "px", life.Milliseconds()))
}

func (f *Feed) get(key string) (string, error) {
	cmd := redisconn.Cmd(1, "get", key)
	if err := f.conn.Aside(0, cmd); err != nil {
		return "", err
	}
	stored, _ := cmd.Text()
	return snapshotFormat.Open(key, stored)
}
