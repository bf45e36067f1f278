package blacklist

import (
	"maps"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// An imported list lives in a hash of its own, one chunk to a field, written
// before the record that names it. Each chunk travels alone, so no command
// holds Redis up, and a reader sees the old list or the new one, never a mix.

// orphanSeconds is the life of chunks that no record names: an upload in
// progress, or a replaced list that an instance may still be fetching.
const orphanSeconds = 120

// chunksOf returns the key of the hash that holds a list's chunks, and their number, from the list's record.
func (sy *syncer) chunksOf(rec record) (key string, count int) {
	id, chunks, _ := strings.Cut(rec.text, " ")
	count, _ = strconv.Atoi(chunks)
	return sy.conn.Prefix + ":bans:list:" + id, count
}

// saveList stores a list in the mirror and then in Redis. It merges the list a second time because
// save may have raised the version of its record.
func (sy *syncer) saveList(l list) error {
	field := listField + l.source
	previous := sy.owner.mirror.list(l.source).record
	sy.owner.mirror.mergeList(l)
	err := sy.uploadList(l, previous, func() (err error) {
		l.record, err = sy.save(field, l.record)
		return err
	})
	sy.owner.mirror.mergeList(l)
	return err
}

// uploadList writes a list's chunks to Redis, calls storeRecord to store the record that names
// them, and then makes the chunks of the previous list expire.
func (sy *syncer) uploadList(l list, previous record, storeRecord func() error) error {
	key, _ := sy.chunksOf(l.record)
	for i, chunk := range l.set.Chunks() {
		if err := sy.conn.DoUnbatched(0, redisconn.Cmd(1, "hset", key, i, chunk)); err != nil {
			return sy.notStored(err)
		}
		if i == 0 && previous != l.record {
			if err := sy.conn.Do(redisconn.Cmd(1, "expire", key, orphanSeconds)); err != nil {
				return sy.notStored(err)
			}
		}
	}
	// The chunks lose their expiry before the record names them. A crash in between only leaks
	// chunks, whereas the other order would lose the list.
	if err := sy.conn.Do(redisconn.Cmd(1, "persist", key)); err != nil {
		return sy.notStored(err)
	}
	if err := storeRecord(); err != nil {
		return err
	}
	if old, _ := sy.chunksOf(previous); previous.kind == imported && old != key {
		_ = sy.conn.Do(redisconn.Cmd(1, "expire", old, orphanSeconds)) // the new list is stored either way
	}
	return nil
}

// want notes the record of a list in Redis, for fetchLists to fetch its chunks.
func (sy *syncer) want(source string, rec record) {
	sy.mu.Lock()
	defer sy.mu.Unlock()
	if rec.version >= sy.wanted[source].version {
		sy.wanted[source] = rec
	}
}

// awaits reports whether Redis has the record of a source's list, and this instance has not yet
// fetched its chunks.
func (sy *syncer) awaits(source string) bool {
	sy.mu.Lock()
	defer sy.mu.Unlock()
	_, wanted := sy.wanted[source]
	return wanted
}

// fetchLists fetches the chunks of the wanted lists, and stores the lists in the mirror. It does
// not run on the follower's goroutine, so that a large list delays no other ban.
func (sy *syncer) fetchLists() {
	sy.mu.Lock()
	wanted := maps.Clone(sy.wanted)
	sy.mu.Unlock()
	for source, rec := range wanted {
		have := sy.owner.mirror.list(source).record
		if have.text != rec.text && have.version <= rec.version {
			set, err := sy.fetch(rec)
			if err != nil {
				continue // the list stays wanted; if chunks are lost, an instance that has them restores them
			}
			sy.owner.mirror.mergeList(list{source: source, record: rec, set: set})
		}
		sy.mu.Lock()
		if sy.wanted[source] == rec {
			delete(sy.wanted, source)
		}
		sy.mu.Unlock()
	}
}

// fetch reads a list's chunks from Redis, one command for each.
func (sy *syncer) fetch(rec record) (*ipset.Set, error) {
	key, count := sy.chunksOf(rec)
	var chunks []string
	for i := range count {
		cmd := redisconn.Cmd(1, "hget", key, i)
		if err := sy.conn.DoUnbatched(0, cmd); err != nil {
			return nil, err
		}
		chunk, _ := cmd.Text()
		chunks = append(chunks, chunk)
	}
	return ipset.FromChunks(chunks)
}

// restoreLists uploads again the chunks that Redis has evicted.
func (sy *syncer) restoreLists() {
	for _, l := range sy.owner.mirror.allLists() {
		key, count := sy.chunksOf(l.record)
		storedChunks := redisconn.Cmd(1, "hlen", key)
		storedRecord := redisconn.Cmd(1, "hget", sy.recordsKey(), listField+l.source)
		if err := sy.conn.Do(storedChunks, storedRecord); err != nil {
			continue
		}
		if storedRecord.Val() == l.record.String() && storedChunks.Val() != int64(count) {
			_ = sy.uploadList(l, l.record, func() error { return nil }) // a failure is tried again at the next tick
		}
	}
}
