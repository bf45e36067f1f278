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
// each master gets a breaker and pipelines of its own, so an unhealthy master fails only the
// calls for its keys. It is safe for concurrent use.
type Shards struct {
	// whole is the Conn to all of Redis. It makes the checks at start-up, and carries the calls if
	// Redis is a single server. On a Cluster it is down while a slot has no master.
	whole *Conn

	mu       sync.Mutex // held while byMaster is replaced, and guards closed
	closed   bool
	byMaster atomic.Pointer[map[string]*shard]
	retired  atomic.Int64 // the sum of Status.Errors of the shards that have been removed
}

// shard is the Conn to one master of a Cluster.
type shard struct {
	*Conn
	// key is a key that was on the shard's master lately. The breaker's probes go to that key's slot.
	key atomic.Pointer[string]
}

// NewShards checks the client and connects, as New does. A master's shard is made at the first call
// for one of its keys.
func NewShards(client redis.UniversalClient, cfg Config, needs Needs) (*Shards, error) {
	whole, err := New(client, cfg, needs)
	if err != nil {
		return nil, err
	}
	s := &Shards{whole: whole}
	s.byMaster.Store(&map[string]*shard{})
	return s, nil
}

// isSplit reports whether calls go to the shards of the masters, which takes a Cluster whose map of
// the slots has been loaded.
func (s *Shards) isSplit() bool { return s.whole.cluster != nil && s.whole.cluster.loaded.Load() }

// AllDown reports whether every call is sure to fail.
func (s *Shards) AllDown() bool { return !s.isSplit() && !s.whole.Up() }

// IsOneServer reports whether one script can reach any key, as on a single server. It is always
// false unless Needs.AsksIfOneServer is set.
func (s *Shards) IsOneServer() bool { return s.whole.isOneServer.Load() }

// NoteSharedCall tells the Shards that the next command carries the work of several callers. That ends
// the run of lone calls, so the command is not sent as a direct call; see direct.go.
func (s *Shards) NoteSharedCall() {
	if q := s.whole.queue.Load(); q != nil {
		q.endLoneRun()
	}
}

// Run sends cmd to the master of key, which must have no hash tag. script is the script that cmd calls, or nil.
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

// add returns the shard of a master, which it makes if there is none yet. It then also closes the
// shards of servers that are no longer masters of their keys. After Close it makes no shard, and
// returns nil for a new master.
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
	sh.probeKeys = func(context.Context) ([]string, error) {
		return []string{sh.probeKey(*sh.key.Load())}, nil
	}
	sh.probed.Store(&[]string{key})
	sh.roundTrip = s.whole.RoundTrip
	sh.AssumeUp()
	shards[master] = sh
	s.byMaster.Store(&shards)
	return sh
}

// serves reports whether addr is still the master of its shard's key. If the master cannot be
// looked up, it assumes so.
func (s *Shards) serves(addr string, sh *shard) bool {
	master, err := s.whole.cluster.masterOf(context.Background(), *sh.key.Load())
	return err != nil || master == addr
}

// Status returns the status of all masters together: degraded if any present master is, and with
// the errors of all.
func (s *Shards) Status() breaker.Status {
	sum := s.whole.Status().Add(breaker.Status{Errors: s.retired.Load()})
	for addr, sh := range *s.byMaster.Load() {
		status := sh.Status()
		status.Degraded = status.Degraded && s.serves(addr, sh)
		sum = sum.Add(status)
	}
	return sum
}

// Close stops the goroutines of every shard, and leaves the client open.
func (s *Shards) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for _, sh := range *s.byMaster.Load() {
		sh.Close()
	}
	s.whole.Close()
}
