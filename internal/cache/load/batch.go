package load

import (
	"sync"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// batch is a group of flights that wait for one slot, and go out as one query.
//
// A batch starts to wait as soon as it has one flight, and takes more until it gets the slot or is full. So batching
// adds no delay: on an idle instance a batch is one key, and batches grow only as the database falls behind.
type batch[K comparable] struct {
	caller  Caller
	flights []*Flight[K] // guarded by flights.mu, until the batch is closed

	// lent is closed by lend, when a load that holds a slot waits for this batch. The batch then runs on that
	// load's slot.
	lent chan struct{}
	lend func()
}

func newBatch[K comparable](caller Caller) *batch[K] {
	b := &batch[K]{caller: caller, lent: make(chan struct{})}
	b.lend = sync.OnceFunc(func() { close(b.lent) })
	return b
}

// batchID is equal for the callers whose keys one query can serve.
type batchID struct {
	tenant string
	view   depend.View
}

// enqueue adds flights to the caller's open batch, and opens a new batch when there is none or it has size flights.
// It returns the new batches, for each of which the caller must get a slot.
func (fs *flights[K]) enqueue(caller Caller, all []*Flight[K], size int) (made []*batch[K]) {
	id := batchID{caller.Tenant, caller.View}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for _, f := range all {
		b := fs.open[id]
		if b == nil || len(b.flights) == size {
			b = newBatch[K](caller)
			fs.open[id] = b
			made = append(made, b)
		}
		b.add(f)
	}
	return made
}

// close keeps further flights out of a batch, and returns the batch's flights.
func (fs *flights[K]) close(b *batch[K]) []*Flight[K] {
	id := batchID{b.caller.Tenant, b.caller.View}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if fs.open[id] == b {
		delete(fs.open, id)
	}
	return b.flights
}

// assign puts flights in a batch that takes no others.
func (fs *flights[K]) assign(b *batch[K], all []*Flight[K]) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	b.add(all...)
}

// add puts flights in the batch. The caller holds flights.mu.
func (b *batch[K]) add(flights ...*Flight[K]) {
	for _, f := range flights {
		f.batch = b
		b.flights = append(b.flights, f)
		if f.hasLender {
			b.lend()
		}
	}
}
