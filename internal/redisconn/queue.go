package redisconn

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

const workers = 2 // pipelines in flight at once

// queue feeds batches to the workers during one period of the breaker. A batch goes out as
// soon as a worker is free, and callers that arrive until then share it.
type queue struct {
	link     *link
	period   *breaker.Period
	wake     chan struct{}
	inFlight [workers + 1]atomic.Pointer[batch] // the last is a direct call's
	requests atomic.Int64                       // callers in join, but for background work

	mu        sync.Mutex // guards the fields below, and the batches that wait
	waiting   []*batch
	positions map[string]int // of the keys in indexed, the batch that was last given some
	indexed   *batch
	ended     bool
	lone      int           // requests in a row that found no other
	copied    *redis.Client // for direct calls; may be nil
	copiedAt  time.Time
	lastKeys  int // in the last batch, as a guess at the next one's size
}

func newQueue(period *breaker.Period, l *link) *queue {
	q := &queue{link: l, period: period, wake: make(chan struct{}, workers), positions: map[string]int{}}
	for worker := range workers {
		l.Go(func() { q.runWorker(worker) })
	}
	go q.watch()
	return q
}

// join lets add put a caller's work in the open batch, and waits for the answer.
func (q *queue) join(background bool, add func(*batch)) (*batch, error) {
	if !background {
		q.requests.Add(1)
		defer q.requests.Add(-1)
	}
	q.mu.Lock()
	if q.ended {
		q.mu.Unlock()
		return nil, breaker.ErrDown
	}
	if client := q.directClient(background); client != nil {
		b := newBatch()
		add(b)
		q.inFlight[workers].Store(b)
		q.mu.Unlock()
		q.sendDirectly(client, b)
		return b, b.err
	}
	fresh := len(q.waiting) == 0 || q.waiting[len(q.waiting)-1].size() >= maxBatch
	if fresh {
		q.waiting = append(q.waiting, newBatch())
	}
	b := q.waiting[len(q.waiting)-1]
	add(b)
	q.mu.Unlock()
	if fresh {
		select {
		case q.wake <- struct{}{}:
		default:
		}
	}
	<-b.done
	return b, b.err
}

func (q *queue) do(background bool, cmds []*redis.Cmd) error {
	for len(cmds) > 0 {
		n := min(len(cmds), maxBatch)
		if _, err := q.join(background, func(b *batch) { b.add(cmds[:n]) }); err != nil {
			return err
		}
		cmds = cmds[n:]
	}
	return nil
}

func (q *queue) get(background bool, keys, values []string) error {
	positions := make([]int, 0, 8)
	b, err := q.join(background, func(b *batch) {
		if b.keys == nil {
			b.keys = make([]string, 0, max(q.lastKeys, len(keys)))
		}
		if q.indexed != b {
			q.index(b)
		}
		for _, key := range keys {
			positions = append(positions, q.position(b, key))
		}
	})
	if err != nil {
		return err
	}
	for i, at := range positions {
		values[i] = b.values[at]
	}
	return nil
}

// position adds a key to the indexed batch, unless it is known to be there.
func (q *queue) position(b *batch, key string) int {
	at, found := q.positions[key]
	if !found {
		at, b.keys = len(b.keys), append(b.keys, key)
		q.positions[key] = at
	}
	return at
}

// index turns the map of positions over to another batch. It makes a new one if the old has grown so large that clearing it is slow.
func (q *queue) index(b *batch) {
	if len(q.positions) > maxBatch {
		q.positions = map[string]int{}
	}
	clear(q.positions)
	q.indexed = b
}

func (q *queue) next(worker int) *batch {
	runtime.Gosched() // callers who are about to ask get into this batch, and save it a round trip
	q.mu.Lock()
	defer q.mu.Unlock()
	var b *batch
	if len(q.waiting) > 0 {
		b = q.waiting[0]
		q.lastKeys = len(b.keys)
		q.waiting = append(q.waiting[:0], q.waiting[1:]...)
	}
	q.inFlight[worker].Store(b)
	return b
}

func (q *queue) runWorker(worker int) {
	for {
		for b := q.next(worker); b != nil; b = q.next(worker) {
			q.send(q.period.Context, q.link.client, b)
		}
		select {
		case <-q.wake:
		case <-q.period.Done():
			return
		}
	}
}

// send finishes the batch, however it goes.
func (q *queue) send(ctx context.Context, client redis.Cmdable, b *batch) {
	values, err := q.link.send(ctx, client, b)
	if unhealthy(err) {
		q.trip(err)
	}
	b.finish(values, err)
}

func (q *queue) trip(cause error) {
	q.link.TripIn(q.period, cause)
	q.end()
}

// end releases every caller. A worker that is blocked on the server is left behind.
func (q *queue) end() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ended = true
	for _, b := range q.waiting {
		b.finish(nil, breaker.ErrDown)
	}
	q.waiting = nil
	for i := range q.inFlight {
		if b := q.inFlight[i].Load(); b != nil {
			b.finish(nil, breaker.ErrDown)
		}
	}
}
