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

// call is a request in a batch. Callers who ask to take the same tokens share one.
type call struct {
	request
	callers int
	// ahead is the number of further callers to ask for, whose tokens become a lease.
	ahead int

	digest string
	// allowed is how many of all those every part so far has allowed. They are the first ones.
	allowed int
	toFull  []int64
}

// batch is the calls that go to Redis together. The caller who has opened it sends it.
type batch struct {
	lane  uint64
	calls []call
	parts int // of all its calls
	done  chan struct{}
	err   error // set before done closes
}

// add returns the index of the caller's call, and its place among that call's callers.
func (b *batch) add(r request, ahead int) (index, place int) {
	for i := range b.calls {
		if c := &b.calls[i]; c.key.Hash == r.key.Hash && c.request == r && r.action.verb == take {
			c.callers++
			return i, c.callers - 1
		}
	}
	b.calls = append(b.calls, call{request: r, callers: 1, ahead: ahead})
	b.parts += len(r.quota.parts)
	return len(b.calls) - 1, 0
}

// lane is a line of batches.
type lane struct {
	open *batch // that callers can still join, or nil
	// turns holds a value for each batch that is on its way.
	turns   chan struct{}
	batches int // that have not finished
	// lastSize is the number of calls in the last batch, for which the next has room.
	lastSize int
}

// batcher gathers the callers who come while earlier batches are on their way. It is safe for concurrent use.
type batcher struct {
	send func(*batch) error

	mu    sync.Mutex // guards lanes, their fields, and their open batches
	lanes map[uint64]*lane
}

// do puts a request in a batch of a lane, and waits for its result. It also returns the caller's place in the call.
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
	b, isCrowded := l.open, l.batches > 1
	index, place := b.add(r, ahead)
	bt.mu.Unlock()

	if opens {
		bt.lead(l, b, isCrowded)
	} else {
		<-b.done
	}
	return &b.calls[index], place, b.err
}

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
