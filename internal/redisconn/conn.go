// Package redisconn is the one way to Redis, so that every component degrades
// alike. It adds three things to the user's go-redis client, whatever its options.
//
// A budget. go-redis ignores deadlines by default, and a frozen server would hold
// a request for many seconds. So commands run on goroutines of this package, and a
// watchdog releases a caller when its pipeline has gone unanswered for the budget. A
// caller that has the connection to itself sends on its own goroutine; see direct.go.
//
// A breaker. After one such failure no request waits at all, until a background
// probe finds the server healthy; see package breaker.
//
// Batching. Callers that arrive while a pipeline is on its way share the next one.
// Even one command goes as a pipeline, because from version 9.23 go-redis keeps a pool
// of connections for pipelines, which the program's own single commands cannot exhaust.
//
// Nothing that may have run is ever sent twice, because a retry can repeat it:
//
//  1. Redis takes a token, and its answer is lost.
//  2. The client sends the command again.
//  3. One request is charged twice.
//
// A command whose caller was released without an answer may still run later, so callers
// send only commands that do no harm if they run late.
//
// Start at Conn.Run in conn.go, which leads to queue.go, batch.go and watchdog.go. The checks
// at start-up are in client.go and probe.go, and the code for a Cluster in cluster.go and shards.go.
package redisconn

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// retryPause is the wait before a command that did not run is sent again.
const retryPause = 2 * time.Millisecond

// Conn is one component's way to Redis: the user's client behind a budget, a breaker and batching.
// It is safe for concurrent use.
type Conn struct {
	*link
	background bool
}

// link is the state that a Conn shares with the Conn that its Background method returns.
type link struct {
	*breaker.Breaker
	Config
	client  redis.UniversalClient
	cluster *topology // nil for a single server
	needs   Needs
	// probeKeys returns a key on each server that the link depends on.
	probeKeys func(context.Context) ([]string, error)
	queue     atomic.Pointer[queue] // that of the breaker's latest period; nil until the first
	// probed holds the keys of the last ping, by which poolCounts finds the masters in use.
	probed atomic.Pointer[[]string]
	// roundTrip returns how long a round trip takes while the server is healthy.
	roundTrip func() time.Duration
	// poolRefusals counts the times that the client had no connection for a pipeline.
	poolRefusals atomic.Uint32
	// isOneServer is true if connect has found that one script can reach any key.
	isOneServer atomic.Bool
}

// New checks the client and connects. An unreachable server is not an error: the Conn starts down,
// and connects when the server is back. It is an error if the client's options are unsuitable, or
// if the server answers but cannot meet the needs.
func New(client redis.UniversalClient, cfg Config, needs Needs) (*Conn, error) {
	if err := checkClient(client); err != nil {
		return nil, err
	}
	c := newConn(client, cfg, needs, "redis")
	if err := c.Start(); err != nil {
		return nil, fmt.Errorf("redis refused the client: %w", err)
	}
	return c, nil
}

// newConn returns a Conn whose breaker has not been started. server names the server in the log.
func newConn(client redis.UniversalClient, cfg Config, needs Needs, server string) *Conn {
	l := &link{Config: cfg, client: client, needs: needs}
	if cluster, ok := client.(clusterClient); ok {
		l.cluster = &topology{client: cluster}
	}
	l.probeKeys = l.keyOnEachServer
	l.Breaker = breaker.New(breaker.Config{
		Server:      server,
		Budget:      cfg.Budget,
		Logger:      cfg.Logger.With("component", needs.Component),
		Connect:     l.connect,
		IsPermanent: misconfigured,
		Ping:        l.ping,
		OnPeriod:    func(p *breaker.Period) { l.queue.Store(newQueue(p, l)) },
	})
	l.roundTrip = l.RoundTrip
	return &Conn{link: l}
}

// Background returns a Conn on the same link, for work that no request waits for. Its calls still
// go to Redis while the breaker finds Redis too slow for requests.
func (c *Conn) Background() *Conn { return &Conn{link: c.link, background: true} }

// Cmd builds a command whose first key is args[keyAt].
func Cmd(keyAt int8, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(context.Background(), args...)
	cmd.SetFirstKeyPos(keyAt)
	return cmd
}

// Build returns a pipeline that is never sent, for building typed commands.
func (c *Conn) Build() redis.Cmdable { return c.client.Pipeline() }

// Do sends cmds in the next pipeline, and returns the first error among them other than redis.Nil.
// After breaker.ErrDown the commands must not be read, since a worker may still be writing to them.
func (c *Conn) Do(cmds ...*redis.Cmd) error { return c.Run(nil, cmds...) }

// Run is Do for commands of which some call the script s. If Redis does not know the script, Run
// sends those calls again with its source.
func (c *Conn) Run(s *Script, cmds ...*redis.Cmd) error {
	if err := c.exchange(s, cmds); err != nil {
		return c.noteRefusal(err)
	}
	for _, cmd := range cmds {
		if err := cmd.Err(); err != nil && !errors.Is(err, redis.Nil) {
			return c.noteRefusal(err)
		}
	}
	return nil
}

// exchange sends cmds, and sends again those that Redis has turned away without running them. Redis
// turns away the call of a script that it does not know, and a command whose keys are on two
// masters while their slot moves. A slot that is still moving after BackgroundTimeout trips the breaker.
//
// The error concerns all the commands. The error of a single command is left in that command.
func (c *Conn) exchange(s *Script, cmds []*redis.Cmd) error {
	q, err := c.openQueue()
	if err == nil {
		err = q.do(c.background, cmds)
	}
	var firstRefusal time.Time
	for err == nil {
		refused, again, moving := turnedAway(s, cmds)
		if len(again) == 0 {
			break
		}
		if firstRefusal.IsZero() {
			firstRefusal = time.Now()
		}
		if moving != nil && time.Since(firstRefusal) >= c.BackgroundTimeout() {
			q.trip(moving)
		} else if moving != nil {
			time.Sleep(retryPause)
		}
		err = q.do(c.background, again)
		for i := 0; err == nil && i < len(again); i++ {
			refused[i].SetVal(again[i].Val())
			refused[i].SetErr(again[i].Err())
		}
	}
	return err
}

// turnedAway returns the commands that Redis did not run, and for each a copy to send in its place.
// If a moving slot was the reason for any, moving is Redis's error about it.
func turnedAway(script *Script, cmds []*redis.Cmd) (refused, again []*redis.Cmd, moving error) {
	for _, cmd := range cmds {
		err := cmd.Err()
		if err == nil {
			continue
		}
		s := calledBy(cmd, script)
		switch {
		case redis.HasErrorPrefix(err, "TRYAGAIN"): // only our scripts have several keys
			moving = err
		case s == nil || !redis.HasErrorPrefix(err, "NOSCRIPT"):
			continue
		}
		refused = append(refused, cmd)
		again = append(again, s.withSource(cmd))
	}
	return refused, again, moving
}

// Get reads string keys into values. A key that is missing, or of another type, reads as "".
func (c *Conn) Get(keys, values []string) error {
	cmds := make([]*redis.Cmd, len(keys))
	for i, key := range keys {
		// Unlike GET, MGET does not fail on a key of another type. It gets only one key,
		// because on a Cluster its keys must share a slot.
		cmds[i] = Cmd(1, "mget", key)
	}
	if err := c.Do(cmds...); err != nil {
		return err
	}
	for i, cmd := range cmds {
		found, _ := cmd.Slice()
		values[i], _ = found[0].(string)
	}
	return nil
}

// openQueue returns the queue of the breaker's present period. It returns breaker.ErrDown if there
// is no such period, or if the period is slow and c is for requests.
func (c *Conn) openQueue() (*queue, error) {
	q := c.queue.Load()
	if q == nil || !c.IsIn(q.period) {
		return nil, breaker.ErrDown
	}
	if q.period.Slow && !c.background {
		return nil, breaker.ErrDown
	}
	return q, nil
}

// DoUnbatched sends a blocking or bulky command of background work, outside the pipelines that requests
// wait for. block is how long the command may block in Redis, and DoUnbatched waits for that time plus
// BackgroundTimeout. A late answer does not trip the breaker, since the command may only be waiting for a
// connection.
//
// If a blocking command is late, DoUnbatched returns a breaker.Timeout without counting a refusal, and
// the caller judges whether the delay did harm. It may be innocent: when a Cluster moves the
// command's slot, the client starts the command afresh on the new master.
func (c *Conn) DoUnbatched(block time.Duration, cmd redis.Cmder) error {
	err := c.Call(block+c.BackgroundTimeout(), func(period context.Context) error {
		var err error
		if block == 0 || c.pipelinesCanBlock(block) {
			err = c.pipeline(period, cmd)
		} else {
			err = c.client.Process(period, once{cmd})
		}
		if unhealthy(err) && period.Err() == nil {
			c.Trip(err)
		}
		return err
	})
	if block > 0 && errors.As(err, new(breaker.Timeout)) {
		return err
	}
	return c.noteRefusal(err)
}

// pipelinesCanBlock reports whether the client's ReadTimeout is long enough for a pipeline to block
// for that time. go-redis extends the timeout for a blocking command only outside a pipeline.
func (l *link) pipelinesCanBlock(block time.Duration) bool {
	s, known := settingsOf(l.client)
	return known && (s.readTimeout <= 0 || s.readTimeout > block+time.Second)
}

// noteRefusal counts err as a refusal in the breaker's status, and returns err. It does not count
// ErrDown, whose outage has been counted, or the ordinary answers redis.Nil and NOSCRIPT.
func (l *link) noteRefusal(err error) error {
	if err == nil || errors.Is(err, breaker.ErrDown) {
		return err
	}
	isOrdinary := errors.Is(err, redis.Nil) || redis.HasErrorPrefix(err, "NOSCRIPT")
	if !isOrdinary {
		l.Refused(withAdvice(err))
	}
	return err
}
