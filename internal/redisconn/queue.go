package redisconn

import (
	"context"
	"runtime"
	"slices"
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
	inFlight [workers + 1]atomic.Pointer[batch] // the batch that each worker is sending, and last that of a direct call
	requests atomic.Int64                       // callers that are in join, not counting background work

	mu       sync.Mutex // guards the fields below, and the commands of the waiting batches
	waiting  []*batch
	ended    bool
	lone     int           // the run of lone calls: requests in a row that met no other, and no slow answer
	copied   *redis.Client // the client for direct calls; nil if there can be none
	copiedAt time.Time
}

// newQueue starts the workers and the watchdog, which run until the period ends.
func newQueue(period *breaker.Period, l *link) *queue {
	q := &queue{link: l, period: period, wake: make(chan struct{}, workers)}
	for worker := range workers {
		l.Go(func() { q.runWorker(worker) })
	}
	go q.watch()
	return q
}

// join adds a caller's commands to the last waiting batch, or to a new batch if that one is full,
// and waits for the answer. A lone caller may send its own batch instead; see direct.go.
func (q *queue) join(background bool, cmds []*redis.Cmd) error {
	if !background {
		q.requests.Add(1)
		defer q.requests.Add(-1)
	}
	q.mu.Lock()
	if q.ended {
		q.mu.Unlock()
		return breaker.ErrDown
	}
	if client := q.directClient(background); client != nil {
		b := newBatch()
		b.add(cmds)
		q.inFlight[workers].Store(b)
		q.mu.Unlock()
		q.sendDirectly(client, b)
		return b.err
	}
	fresh := len(q.waiting) == 0 || len(q.waiting[len(q.waiting)-1].cmds) >= maxBatch
	if fresh {
		q.waiting = append(q.waiting, newBatch())
	}
	b := q.waiting[len(q.waiting)-1]
	b.add(cmds)
	q.mu.Unlock()
	if fresh {
		select {
		case q.wake <- struct{}{}:
		default:
		}
	}
	<-b.done
	return b.err
}

// do is join for any number of commands. It sends them in parts of at most maxBatch, one after another.
func (q *queue) do(background bool, cmds []*redis.Cmd) error {
	for part := range slices.Chunk(cmds, maxBatch) {
		if err := q.join(background, part); err != nil {
			return err
		}
	}
	return nil
}

// next takes the oldest waiting batch, and marks it as the worker's batch in flight. It returns nil
// if no batch waits.
func (q *queue) next(worker int) *batch {
	runtime.Gosched() // lets callers who are about to ask join this batch, which saves a round trip
	q.mu.Lock()
	defer q.mu.Unlock()
	var b *batch
	if len(q.waiting) > 0 {
		b = q.waiting[0]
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

// send sends a batch, and always releases its callers. It trips the breaker if the server is unhealthy.
func (q *queue) send(ctx context.Context, client redis.Cmdable, b *batch) {
	sent := time.Now()
	err := q.link.exec(ctx, client, b.cmds)
	q.noteAnswer(time.Since(sent))
	if unhealthy(err) {
		q.trip(err)
	}
	b.finish(err)
}

// trip ends the queue's period because of a failure, and releases the callers.
func (q *queue) trip(cause error) {
	q.link.TripIn(q.period, cause)
	q.end()
}

// end releases every caller with breaker.ErrDown, and turns later callers away. It does not wait
// for a worker that is blocked on the server.
func (q *queue) end() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ended = true
	for _, b := range q.waiting {
		b.finish(breaker.ErrDown)
	}
	q.waiting = nil
	for i := range q.inFlight {
		if b := q.inFlight[i].Load(); b != nil {
			b.finish(breaker.ErrDown)
		}
	}
}
