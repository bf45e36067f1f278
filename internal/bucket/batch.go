package bucket

import (
	"runtime"
	"sync"
)

const (
	// batchesInFlight lets Redis work on one batch while this process makes the next.
	batchesInFlight = 2
	// maxParts keeps a script to a few milliseconds of Redis's time.
	maxParts = 512
)

// request is one action on one key's quota.
type request struct {
	quota  *Quota
	key    Key
	action action
}

// call is a request in a batch, and its result. Callers who take the same cost from the same buckets share one
// call.
type call struct {
	request
	// callers is the number of callers who share the call.
	callers int
	// ahead is the number of future callers to take tokens for. Their tokens become a lease.
	ahead int

	// digest stands for the key's text in Redis.
	digest string
	// allowed starts at callers+ahead, and falls to the number that every part so far has allowed. The callers who
	// joined first are the ones allowed.
	allowed int
	// toFull is each limit's time to full after the call, in ticks of Redis's clock.
	toFull []int64
}

// batch is the calls that go to Redis together. The caller who has opened it sends it.
type batch struct {
	lane  uint64
	calls []call
	parts int // of all its calls
	done  chan struct{}
	err   error // set before done closes
}

// add puts a request in the batch, where it joins an identical take if there is one. It returns the index of the
// request's call, and the caller's place among that call's callers.
func (b *batch) add(r request, ahead int) (index, place int) {
	for i := range b.calls {
		c := &b.calls[i]
		if c.key.Hash == r.key.Hash && c.request == r && r.action.verb == take {
			c.callers++
			return i, c.callers - 1
		}
	}
	b.calls = append(b.calls, call{request: r, callers: 1, ahead: ahead})
	b.parts += len(r.quota.parts)
	return len(b.calls) - 1, 0
}

// lane is a queue of batches whose requests can share a script; see sharedBuckets.laneOf.
type lane struct {
	open *batch // the batch that callers can still join, or nil
	// turns is a semaphore. It holds a value for each batch that is being sent.
	turns   chan struct{}
	batches int // the number of batches that have not finished
	// lastSize is the number of calls in the last batch. The next batch is allocated with that capacity.
	lastSize int
}

// batcher gathers the callers who arrive while earlier batches are being sent, so that they share one round trip.
// It is safe for concurrent use.
type batcher struct {
	send func(*batch) error

	mu    sync.Mutex // guards lanes, their fields, and their open batches
	lanes map[uint64]*lane
}

// do adds a request to a lane's open batch, and waits until that batch has been sent. It returns the call that
// holds the result, and the caller's place among that call's callers.
func (bt *batcher) do(laneID uint64, r request, ahead int) (_ *call, place int, err error) {
	bt.mu.Lock()
	l := bt.lanes[laneID]
	if l == nil {
		l = &lane{turns: make(chan struct{}, batchesInFlight)}
		bt.lanes[laneID] = l
	}
	opens := l.open == nil || l.open.parts >= maxParts
	if opens {
		l.open = &batch{lane: laneID, calls: make([]call, 0, l.lastSize), done: make(chan struct{})}
		l.batches++
	}
	b := l.open
	isCrowded := l.batches > 1
	index, place := b.add(r, ahead)
	bt.mu.Unlock()

	if opens {
		bt.lead(l, b, isCrowded)
	} else {
		<-b.done
	}
	return &b.calls[index], place, b.err
}

// lead waits for the lane's turn, closes the batch to new callers, and sends it. The caller who opened the batch
// runs it.
func (bt *batcher) lead(l *lane, b *batch, isCrowded bool) {
	l.turns <- struct{}{}
	defer bt.finish(l, b)
	if isCrowded {
		runtime.Gosched() // callers who are about to ask get into this batch, and save a round trip
	}
	bt.mu.Lock()
	if l.open == b {
		l.open = nil
	}
	bt.mu.Unlock()
	b.err = bt.send(b)
}

// finish wakes the batch's callers, and lets the lane send its next batch. It deletes a key's lane that has become
// idle.
func (bt *batcher) finish(l *lane, b *batch) {
	bt.mu.Lock()
	l.lastSize = len(b.calls)
	l.batches--
	if l.batches == 0 && b.lane != commonLane {
		delete(bt.lanes, b.lane)
	}
	bt.mu.Unlock()
	<-l.turns
	close(b.done)
}
