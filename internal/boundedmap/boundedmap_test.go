package boundedmap

import (
	"testing"
)

// until is an entry that is worth the time that it has left.
type until float64

func (u until) Worth(now int64) float64 { return float64(u) - float64(now) }

func put(m *Map[uint64, until], key uint64, v until, now int64) {
	shard := m.Lock(key)
	defer shard.Unlock()
	_, found := shard.Get(key)
	shard.Put(key, v, found, now)
}

func has(m *Map[uint64, until], key uint64) bool {
	shard := m.Lock(key)
	defer shard.Unlock()
	_, found := shard.Get(key)
	return found
}

func TestFloodStaysWithinTheBoundAndSparesWhatIsWorthMore(t *testing.T) {
	m := New[uint64, until](640)
	put(m, 0, 1000, 0)
	for key := range uint64(100_000) {
		put(m, key+1, 1, 0)
	}
	if m.Len() != 640 || !has(m, 0) {
		t.Errorf("%d entries; the valuable one is kept: %v", m.Len(), has(m, 0))
	}
}

func TestWorthlessEntriesMakeRoomBeforeTheMapIsFull(t *testing.T) {
	m := New[uint64, until](10_000_000)
	for now := range int64(10_000) {
		put(m, uint64(now)*shards, until(now+1), now)
	}
	if m.Len() > 1100 {
		t.Errorf("%d entries, of which one is live", m.Len())
	}
}

func TestSizeStaysNearTwiceTheLiveEntries(t *testing.T) {
	const live = 2000
	m := New[uint64, until](10_000_000)
	for now := range int64(200 * live) {
		put(m, uint64(now)*shards, until(now+live), now)
	}
	if m.Len() > 3*live {
		t.Errorf("%d entries, of which %d are live", m.Len(), live)
	}
}
