package redisconn

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Shards is a Conn for a component whose keys do not depend on each other. On a Cluster
// each master gets a breaker and pipelines of its own, so a sick one fails only the
// calls for its keys. It is safe for concurrent use.
type Shards struct {
	// whole makes the checks at start-up, serves a single server, and is down while a slot has no master.
	whole *Conn

	mu       sync.Mutex // held while byMaster is replaced, and guards closed
	closed   bool
	byMaster atomic.Pointer[map[string]*shard]
	retired  atomic.Int64 // the errors of the shards that are gone
}

type shard struct {
	*Conn
	// key is one that was on its master lately. The probes go to the same slot.
	key atomic.Pointer[string]
}

// NewShards is like New.
func NewShards(client redis.UniversalClient, cfg Config, needs Needs) (*Shards, error) {
	whole, err := New(client, cfg, needs)
	if err != nil {
		return nil, err
	}
	s := &Shards{whole: whole}
	s.byMaster.Store(&map[string]*shard{})
	return s, nil
}

func (s *Shards) isSplit() bool { return s.whole.cluster != nil && s.whole.cluster.loaded.Load() }

// AllDown reports whether every call is sure to fail.
func (s *Shards) AllDown() bool { return !s.isSplit() && !s.whole.Up() }

// IsOneServer reports whether a script can reach any key. It needs Needs.AsksIfOneServer.
func (s *Shards) IsOneServer() bool { return s.whole.isOneServer.Load() }

// NoteCrowd says that the next command is for several callers, and so is no lone one; see direct.go.
func (s *Shards) NoteCrowd() {
	if q := s.whole.queue.Load(); q != nil {
		q.endLoneRun()
	}
}

// Run sends a command to the master of a key, which has no hash tag. The script is the one that it calls, or nil.
func (s *Shards) Run(script *Script, key string, cmd *redis.Cmd) error {
	if !s.isSplit() {
		return s.whole.Run(script, cmd)
	}
	master, err := s.whole.cluster.masterOf(context.Background(), key)
	if err != nil {
		s.whole.Trip(err) // the key has no master just now
		return err
	}
	sh := (*s.byMaster.Load())[master]
	if sh == nil {
		sh = s.add(master, key)
		if sh == nil {
			return breaker.ErrDown
		}
	}
	err = sh.Run(script, cmd)
	if err != nil {
		failed := key // a copy, so that only a failure allocates
		sh.key.Store(&failed)
	}
	return err
}

// add makes the shard of a new master, and retires those of former ones. It returns nil after Close.
func (s *Shards) add(master, key string) *shard {
	s.mu.Lock()
	defer s.mu.Unlock()
	shards := maps.Clone(*s.byMaster.Load())
	if s.closed || shards[master] != nil {
		return shards[master]
	}
	for addr, sh := range shards {
		if !s.serves(addr, sh) {
			delete(shards, addr)
			s.retired.Add(sh.Status().Errors)
			s.whole.Go(sh.Close)
		}
	}
	sh := &shard{Conn: newConn(s.whole.client, s.whole.Config, s.whole.needs, "redis "+master)}
	sh.key.Store(&key)
	sh.probeKeys = func(context.Context) ([]string, error) { return []string{sh.probeKey(*sh.key.Load())}, nil }
	sh.probed.Store(&[]string{key})
	sh.roundTrip = s.whole.RoundTrip
	sh.StartUp()
	shards[master] = sh
	s.byMaster.Store(&shards)
	return sh
}

// serves reports false once another master has taken over a shard's key.
func (s *Shards) serves(addr string, sh *shard) bool {
	master, err := s.whole.cluster.masterOf(context.Background(), *sh.key.Load())
	return err != nil || master == addr
}

// Status is degraded while that of any master is.
func (s *Shards) Status() breaker.Status {
	sum := s.whole.Status().Add(breaker.Status{Errors: s.retired.Load()})
	for addr, sh := range *s.byMaster.Load() {
		status := sh.Status()
		status.Degraded = status.Degraded && s.serves(addr, sh)
		sum = sum.Add(status)
	}
	return sum
}

// Close stops the goroutines.
func (s *Shards) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for _, sh := range *s.byMaster.Load() {
		sh.Close()
	}
	s.whole.Close()
}
