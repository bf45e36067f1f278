// Package store is the cache's second tier, which the instances share: entries, and the locks on their loads.
//
// Nothing here decides whether an entry counts, so any key may vanish or come back at any
// time. That costs a load, never a wrong answer.
package store

import "time"

// Store is safe for concurrent use. An empty string stands for a missing key. After an
// error, any part of a call may have taken effect.
type Store interface {
	// Read fills values with what the keys hold.
	Read(keys, values []string) error
	// Write sets keys.
	Write(items ...Item) error
	// Acquire tries locks, and sets their Holder or their Found. One that its Owner holds is renewed.
	Acquire(locks []Lock) error
	// Release stores the Fill of each lock, and then frees the lock if its Owner holds it.
	Release(locks []Lock) error
}

// Item is a key and its value. An empty value deletes the key.
type Item struct {
	Key, Value string
	TTL        time.Duration // 0 is no expiry
}

// HeadLen is the length of a Head.
const HeadLen = 16

// Head returns the start of a value, which tells one entry from another.
func Head(value string) string { return value[:min(len(value), HeadLen)] }

// None is the Store of an instance that shares nothing. It keeps no value, and grants every lock.
type None struct{}

// Read implements Store.
func (None) Read(_, values []string) error {
	clear(values)
	return nil
}

// Write implements Store.
func (None) Write(...Item) error { return nil }

// Acquire implements Store.
func (None) Acquire(locks []Lock) error {
	for i := range locks {
		locks[i].Holder = locks[i].Owner
	}
	return nil
}

// Release implements Store.
func (None) Release([]Lock) error { return nil }
