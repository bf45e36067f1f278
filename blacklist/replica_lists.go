package blacklist

import (
	"maps"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/link"
	"github.com/ginshield/ginshield/internal/netlist"
)

// An imported list lives in a hash of its own, one chunk to a field, written
// before the record that names it. Each chunk travels alone, so no command
// holds Redis up, and a reader sees the old list or the new one, never a mix.

// orphanSeconds is the life of chunks that no record names: an upload in
// progress, or a replaced list that an instance may still be fetching.
const orphanSeconds = 120

func (r *replica) chunksOf(rec record) (key string, count int) {
	id, chunks, _ := strings.Cut(rec.text, " ")
	count, _ = strconv.Atoi(chunks)
	return r.link.Prefix + ":bans:list:" + id, count
}

func (r *replica) saveList(l list) error {
	field := listField + l.source
	previous := r.owner.mirror.list(l.source).record
	r.owner.mirror.mergeList(l)
	err := r.withChunks(l, previous, func() (err error) {
		l.record, err = r.save(field, l.record)
		return err
	})
	r.owner.mirror.mergeList(l)
	return err
}

// withChunks uploads a list, has name store its record, and retires the previous list.
func (r *replica) withChunks(l list, previous record, name func() error) error {
	key, _ := r.chunksOf(l.record)
	for i, chunk := range l.set.Chunks() {
		if err := r.link.Aside(0, link.Cmd(1, "hset", key, i, chunk)); err != nil {
			return r.notStored(err)
		}
		if i == 0 && previous != l.record {
			if err := r.link.Do(link.Cmd(1, "expire", key, orphanSeconds)); err != nil {
				return r.notStored(err)
			}
		}
	}
	// Kept for good before it is named: a crash in between leaks chunks, where
	// the other order would lose the list.
	if err := r.link.Do(link.Cmd(1, "persist", key)); err != nil {
		return r.notStored(err)
	}
	if err := name(); err != nil {
		return err
	}
	if old, _ := r.chunksOf(previous); previous.kind == imported && old != key {
		_ = r.link.Do(link.Cmd(1, "expire", old, orphanSeconds)) // the new list is stored either way
	}
	return nil
}

func (r *replica) want(source string, rec record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if rec.version >= r.wanted[source].version {
		r.wanted[source] = rec
	}
}

// fetchLists runs apart from the follower, so that a large list delays no single ban.
func (r *replica) fetchLists() {
	r.mu.Lock()
	wanted := maps.Clone(r.wanted)
	r.mu.Unlock()
	for source, rec := range wanted {
		if have := r.owner.mirror.list(source).record; have.text != rec.text && have.version <= rec.version {
			set, err := r.fetch(rec)
			if err != nil {
				continue // an instance that has the chunks restores them
			}
			r.owner.mirror.mergeList(list{source: source, record: rec, set: set})
		}
		r.mu.Lock()
		if r.wanted[source] == rec {
			delete(r.wanted, source)
		}
		r.mu.Unlock()
	}
}

func (r *replica) fetch(rec record) (*netlist.Set, error) {
	key, count := r.chunksOf(rec)
	var chunks []string
	for i := range count {
		cmd := link.Cmd(1, "hget", key, i)
		if err := r.link.Aside(0, cmd); err != nil {
			return nil, err
		}
		chunk, _ := cmd.Text()
		chunks = append(chunks, chunk)
	}
	return netlist.FromChunks(chunks)
}

// restoreLists uploads again the chunks that Redis has evicted.
func (r *replica) restoreLists() {
	for _, l := range r.owner.mirror.allLists() {
		key, count := r.chunksOf(l.record)
		length, named := link.Cmd(1, "hlen", key), link.Cmd(1, "hget", r.recordsKey(), listField+l.source)
		if r.link.Do(length, named) == nil && named.Val() == l.record.String() && length.Val() != int64(count) {
			_ = r.withChunks(l, l.record, func() error { return nil }) // tried again at the next tick
		}
	}
}
