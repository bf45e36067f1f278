// Package store is the cache's second tier, which the instances share: entries, and the locks on their loads.
//
// Nothing here decides whether an entry is still valid, so any key may vanish or come back at any time. That costs
// a load, never a wrong answer.
//
// Start at the Store interface, in store.go. Redis (redis.go), memcached.Store and None implement it, and lock.go
// has the locks.
package store

import "time"

// Store holds strings under keys, and grants locks. An empty string stands for a missing key. After an error, any
// part of a call may have taken effect. A Store is safe for concurrent use.
type Store interface {
	// Read sets values[i] to the value of keys[i].
	Read(keys, values []string) error
	// Write stores each item, or deletes its key if its value is empty.
	Write(items ...Item) error
	// Acquire tries to take each lock, and sets either its Holder or its Found. It renews a lock that its Owner
	// already holds.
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

// Head returns the first HeadLen bytes of a value. A stored entry starts with a random name, so its head tells it
// from every other entry.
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
