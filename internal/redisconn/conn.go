// Package redisconn is the one way to Redis, so that every component degrades
// alike. It adds three things to the user's go-redis client, whatever its options.
//
// A budget. go-redis ignores deadlines by default, and a frozen server would hold
// a request for many seconds. So commands run on goroutines of this package, and a
// caller is released when its pipeline has gone unanswered for the budget. A
// caller with no others around takes a shorter way; see direct.go.
//
// A breaker. After one such failure no request waits at all, until a background
// probe finds the server healthy; see package breaker.
//
// Batching. Callers that arrive while a pipeline is on its way share the next one.
// Even one command goes as a pipeline, because from version 9.23 go-redis keeps a pool
// for those, which the program's own commands cannot fill.
//
// Nothing that may have run is ever sent twice, because a retry can repeat it:
//
//  1. Redis takes a token, and its answer is lost.
//  2. The client sends the command again.
//  3. One request is charged twice.
//
// A command that was given up on may still run later, so callers send only what
// is safe then.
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

// Conn is safe for concurrent use.
type Conn struct {
	*link
	background bool
}

// link is what a Conn shares with its Background.
type link struct {
	*breaker.Breaker
	Config
	client  redis.UniversalClient
	cluster *topology // nil for a single server
	needs   Needs
	// probeKeys returns a key on each server that the link depends on.
	probeKeys func(context.Context) ([]string, error)
	queue     atomic.Pointer[queue] // nil until the first period
	// probed holds the keys of the last ping.
	probed atomic.Pointer[[]string]
	// roundTrip returns the time that one takes to a healthy server.
	roundTrip func() time.Duration
	// poolRefusals counts the times that the client had no connection for a pipeline.
	poolRefusals atomic.Uint32
	isOneServer  atomic.Bool
}

// New connects. An unreachable server is not an error: the Conn starts down
// and picks the server up later. One that cannot meet the needs is.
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

func newConn(client redis.UniversalClient, cfg Config, needs Needs, server string) *Conn {
	l := &link{Config: cfg, client: client, needs: needs}
	if cluster, ok := client.(clusterClient); ok {
		l.cluster = &topology{client: cluster}
	}
	l.probeKeys = l.keyOnEachServer
	l.Breaker = breaker.New(breaker.Config{
		Server:   server,
		Budget:   cfg.Budget,
		Logger:   cfg.Logger.With("component", needs.Component),
		Connect:  l.connect,
		Lasting:  misconfigured,
		Ping:     l.ping,
		OnPeriod: func(p *breaker.Period) { l.queue.Store(newQueue(p, l)) },
	})
	l.roundTrip = l.RoundTrip
	return &Conn{link: l}
}

// Background returns the same connection, for work that no request waits for. It
// goes on while Redis is too slow for requests.
func (c *Conn) Background() *Conn { return &Conn{link: c.link, background: true} }

// Cmd builds a command whose first key is args[keyAt].
func Cmd(keyAt int8, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(context.Background(), args...)
	cmd.SetFirstKeyPos(keyAt)
	return cmd
}

// Build returns a pipeline that is never sent, for building typed commands.
func (c *Conn) Build() redis.Cmdable { return c.client.Pipeline() }

// Do sends cmds in the next pipeline and returns the first error among them,
// redis.Nil aside. After breaker.ErrDown the commands must not be read.
func (c *Conn) Do(cmds ...*redis.Cmd) error { return c.Run(nil, cmds...) }

// Run is Do for commands among which are calls of a script.
func (c *Conn) Run(s *Script, cmds ...*redis.Cmd) error {
	if err := c.exchange(s, cmds); err != nil {
		return c.noted(err)
	}
	for _, cmd := range cmds {
		if err := cmd.Err(); err != nil && !errors.Is(err, redis.Nil) {
			return c.noted(err)
		}
	}
	return nil
}

// exchange sends cmds, and then again those that Redis has turned away without running
// them. It does so with a script that it does not know, and with a command whose keys
// are on two masters while their slot moves.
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
		if moving != nil && time.Since(firstRefusal) >= c.Patience() {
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

// turnedAway returns the commands that did not run, a copy of each to send instead, and the error of a moving slot.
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
		refused, again = append(refused, cmd), append(again, s.withSource(cmd))
	}
	return refused, again, moving
}

// Get reads string keys into values. A key that is missing, or of another type, reads as "".
func (c *Conn) Get(keys, values []string) error {
	cmds := make([]*redis.Cmd, len(keys))
	for i, key := range keys {
		cmds[i] = Cmd(1, "mget", key) // which minds no type, and on a Cluster may not cross slots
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

func (c *Conn) openQueue() (*queue, error) {
	if q := c.queue.Load(); q != nil && c.IsIn(q.period) && (c.background || !q.period.Slow) {
		return q, nil
	}
	return nil, breaker.ErrDown
}

// Aside sends a blocking or bulky command of background work, outside the pipelines
// that requests wait for. It may take block and a second more. Lateness does not trip
// the breaker, since the command may only be waiting for a connection.
//
// A blocking command that is late returns a breaker.Timeout, and its caller judges whether
// that did harm. When a Cluster moves its slot, the client starts it afresh on the new master.
func (c *Conn) Aside(block time.Duration, cmd redis.Cmder) error {
	err := c.Call(block+c.Patience(), func(period context.Context) error {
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
	return c.noted(err)
}

// pipelinesCanBlock reports whether the client's ReadTimeout, which it stretches only for a lone command, is long enough.
func (l *link) pipelinesCanBlock(block time.Duration) bool {
	s, known := settingsOf(l.client)
	return known && (s.readTimeout <= 0 || s.readTimeout > block+time.Second)
}

// noted returns an error, after counting it if it is one that makes a component fall back.
func (l *link) noted(err error) error {
	if err != nil && !errors.Is(err, breaker.ErrDown) && !errors.Is(err, redis.Nil) && !redis.HasErrorPrefix(err, "NOSCRIPT") {
		l.Refused(withAdvice(err))
	}
	return err
}
