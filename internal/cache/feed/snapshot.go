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
	// ChunkBytes is the size of the pieces in which a snapshot is stored, so that no call holds Redis up for long.
	ChunkBytes = 256 << 10

	snapshotFormat sealed.Format = 2
)

// Snapshot describes a copy in Redis of something that the feed keeps current: the log, or a filter.
// Another instance loads its chunks, and replays the feed from its position.
type Snapshot struct {
	Key  string        `json:"-"`
	Life time.Duration `json:"-"`
	// Position is a place in the feed up to which the snapshot reflects every event.
	Position stream.ID `json:"position"`
	// Header is any further data that the snapshot's owner wants to keep with it.
	Header json.RawMessage `json:"header,omitempty"`

	// Save sets these.
	ID     string `json:"id"`
	Chunks int    `json:"chunks"`
}

func (s Snapshot) chunkKey(i int) string { return s.Key + ":" + s.ID + ":" + strconv.Itoa(i) }

// Save replaces the snapshot under s.Key. It stores the chunks first and the description last, so that nobody
// finds an incomplete snapshot.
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
	// The obsolete chunks are not deleted at once, since an instance may be loading them.
	graceSeconds := 5 + obsolete.Chunks/20
	for i := range obsolete.Chunks {
		expire := redisconn.Cmd(1, "expire", obsolete.chunkKey(i), graceSeconds)
		_ = f.conn.Do(expire) // after a failure, the chunk's own TTL ends it
	}
	return err
}

// Find returns the description of the snapshot under a key. It fails if there is none.
func (f *Feed) Find(key string) (Snapshot, error) {
	s := Snapshot{Key: key}
	description, err := f.get(key)
	if err == nil {
		err = json.Unmarshal([]byte(description), &s)
	}
	return s, err
}

// Chunk returns the chunk of a snapshot that has the index i.
func (f *Feed) Chunk(s Snapshot, i int) (string, error) { return f.get(s.chunkKey(i)) }

func (f *Feed) put(key string, body []byte, life time.Duration) error {
	value := snapshotFormat.Seal(key, append(sealed.Start(len(body)), body...))
	return f.conn.DoUnbatched(0, redisconn.Cmd(1, "set", key, value, "px", life.Milliseconds()))
}

func (f *Feed) get(key string) (string, error) {
	cmd := redisconn.Cmd(1, "get", key)
	if err := f.conn.DoUnbatched(0, cmd); err != nil {
		return "", err
	}
	stored, _ := cmd.Text()
	return snapshotFormat.Open(key, stored)
}
