package blacklist

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

const (
	checkEvery = 250 * time.Millisecond
	// A loss of Redis's data that comes with no outage is noticed within these: of the feed, or of the records alone.
	feedPeriod   = 3 * time.Second
	epochEvery   = 5 * time.Second
	startWait    = 10 * time.Second
	writeBackRun = 100 // records to a pipeline
)

// syncer keeps the mirror and the records in Redis equal. Each change is stored
// and published on the feed by one script, and every instance applies it as it
// arrives. Whenever either side may have missed a change, after an outage, a gap
// in the feed or a loss of Redis's data, reconcile compares the two whole and
// gives each what it lacks. That costs a scan of all records, and needs no log
// of what was missed.
type syncer struct {
	owner    *Blacklist
	conn     *redisconn.Conn // for background work
	requests *redisconn.Conn // for what a caller waits for
	base     string
	feed     *stream.Feed
	follower *stream.Follower

	behind  atomic.Bool   // a reconcile is due
	outages atomic.Uint64 // those that a reconcile has followed

	mu     sync.Mutex        // guards the fields below
	epoch  string            // identifies the hash that the last reconcile saw; lost with it
	wanted map[string]record // lists heard of and not yet fetched, by source
}

func newSyncer(owner *Blacklist, conn *redisconn.Conn) *syncer {
	sy := &syncer{owner: owner, conn: conn.Background(), requests: conn, base: conn.Prefix + ":{bans}", wanted: map[string]record{}}
	sy.feed = stream.New(sy.conn, sy.base)
	sy.follower = sy.feed.Follow(feedPeriod, func(_ stream.ID, event string) {
		field, stored, _ := strings.Cut(event, "\n")
		sy.receive(field, stored)
	}, func(stream.ID) error { return sy.reconcile() })
	return sy
}

func (sy *syncer) start(ctx context.Context) {
	sy.owner.running.Go(func() { sy.follower.Run(ctx) })
	for deadline := time.Now().Add(startWait); sy.conn.Up() && sy.follower.Position() == "" && time.Now().Before(deadline); {
		sy.follower.Await("", checkEvery/10)
	}
	sy.fetchLists()
	sy.owner.every(ctx, checkEvery, sy.catchUp)
	sy.owner.every(ctx, epochEvery, sy.checkEpoch)
	sy.owner.every(ctx, checkEvery/5, sy.fetchLists)
	sy.owner.every(ctx, sweepEvery, sy.sweep)
	sy.owner.every(ctx, sweepEvery/5, sy.restoreLists)
}

func (sy *syncer) recordsKey() string { return sy.base + ":records" }

func (sy *syncer) keys(field string) []string {
	return sy.feed.Keys(sy.recordsKey(), sy.base+":expiry", sy.base+":automatic", sy.strikesKey(field))
}

func (sy *syncer) strikesKey(field string) string {
	return sy.base + ":strikes:" + keytext.Digest(field)
}

func (sy *syncer) receive(field, stored string) {
	rec, ok := parseRecord(stored)
	if !ok {
		return
	}
	if source, isList := strings.CutPrefix(field, listField); isList {
		sy.want(source, rec)
		return
	}
	for _, s := range sy.owner.subscribers {
		if s.field == field {
			s.learn(rec, record{})
		}
	}
	name, isExemption := strings.CutPrefix(field, exemptField)
	s, err := parseField(name)
	if err != nil {
		return
	}
	if sy.owner.mirror.exempt(s, rec) && !isExemption {
		sy.behind.Store(true) // a ban that was stored before exemptions were has only the tombstone
	}
	if isExemption {
		return
	}
	if rec.version > sy.owner.mirror.record(s).version && sy.follower.Position() != "" {
		sy.owner.notifyUnban(s, rec)
	}
	if sy.owner.mirror.merge(s, rec) {
		sy.owner.strikes.restart(s, rec)
	}
}

// save stores an operator's action. If Redis has a newer record, from an
// instance whose clock is ahead, the action is still the later one and outbids it.
func (sy *syncer) save(field string, rec record) (record, error) {
	for range 5 {
		cmd := saveScript.Cmd(sy.keys(field), field, rec.String())
		if err := sy.requests.Run(saveScript, cmd); err != nil {
			return rec, sy.notStored(err)
		}
		standing, err := standingRecord(cmd, field, rec)
		if err != nil || standing == rec {
			return rec, err
		}
		rec = rec.after(standing)
	}
	return rec, sy.notStored(errors.New("other instances keep changing the same subject"))
}

// swap stores next unless another instance has replaced expected, and returns the record that
// stands. With an error it returns next.
func (sy *syncer) swap(field string, expected, next record) (record, error) {
	cmd := swapScript.Cmd(sy.keys(field), field, expected.String(), next.String())
	if err := sy.conn.Run(swapScript, cmd); err != nil {
		return next, err
	}
	return standingRecord(cmd, field, next)
}

// standingRecord reads the reply of saveScript or swapScript. With an error it returns the record that was sent.
func standingRecord(cmd *redis.Cmd, field string, sent record) (record, error) {
	stored, _ := cmd.Text()
	standing, ok := parseRecord(stored)
	if !ok {
		return sent, fmt.Errorf("blacklist: Redis holds a record of %q in an unknown format", field)
	}
	return standing, nil
}

func (sy *syncer) notStored(cause error) error {
	sy.behind.Store(true)
	return fmt.Errorf("%w: %w", ErrNotStored, cause)
}

// catchUp reconciles after unsent changes, and after an outage: a failover may drop a ban that no follower has seen.
func (sy *syncer) catchUp() {
	if !sy.conn.Reachable() {
		return
	}
	outages := sy.conn.Outages()
	if sy.outages.Swap(outages) != outages || sy.behind.Load() {
		_ = sy.reconcile() // a failure leaves it due
	}
}

// checkEpoch notices that the records were evicted without their feed.
func (sy *syncer) checkEpoch() {
	cmd := redisconn.Cmd(1, "hget", sy.recordsKey(), epochField)
	if sy.conn.Do(cmd) != nil {
		return
	}
	epoch, _ := cmd.Text()
	sy.mu.Lock()
	defer sy.mu.Unlock()
	if epoch != sy.epoch {
		sy.behind.Store(true)
	}
}

func (sy *syncer) reconcile() (err error) {
	sy.behind.Store(false)
	defer func() { sy.behind.CompareAndSwap(false, err != nil) }()
	epoch := epochScript.Cmd([]string{sy.recordsKey()}, epochField, keytext.Random())
	if err := sy.conn.Run(epochScript, epoch); err != nil {
		return err
	}
	stored, err := sy.scan()
	if err != nil {
		return err
	}
	if err := sy.writeBack(stored); err != nil {
		return err
	}
	sy.mu.Lock()
	defer sy.mu.Unlock()
	sy.epoch, _ = epoch.Text()
	return nil
}

// scan merges every stored record into the mirror, and returns them by field.
func (sy *syncer) scan() (map[string]record, error) {
	stored := map[string]record{}
	for cursor := uint64(0); ; {
		cmd := sy.conn.Build().HScan(context.Background(), sy.recordsKey(), cursor, "", 1000)
		if err := sy.conn.Aside(0, cmd); err != nil {
			return nil, err
		}
		var page []string
		page, cursor = cmd.Val()
		for pair := range slices.Chunk(page, 2) {
			stored[pair[0]], _ = parseRecord(pair[1])
			sy.receive(pair[0], pair[1])
		}
		if cursor == 0 {
			return stored, nil
		}
	}
}

func (sy *syncer) writeBack(stored map[string]record) error {
	var cmds []*redis.Cmd
	lacks := func(field string, rec record) bool {
		lacking := !rec.expired() && rec.replaces(stored[field])
		if lacking {
			cmds = append(cmds, saveScript.Cmd(sy.keys(field), field, rec.String()))
		}
		return lacking
	}
	for s, rec := range sy.owner.mirror.allExemptions() {
		lacks(exemptField+s.field(), rec)
	}
	records, lists := sy.owner.mirror.snapshot()
	for s, rec := range records {
		lacks(s.field(), rec)
	}
	if err := sy.runAll(cmds); err != nil {
		return err
	}
	for _, l := range lists {
		cmds = nil
		if lacks(listField+l.source, l.record) {
			if err := sy.withChunks(l, stored[listField+l.source], func() error { return sy.runAll(cmds) }); err != nil {
				return err
			}
		}
	}
	return nil
}

func (sy *syncer) runAll(cmds []*redis.Cmd) error {
	for run := range slices.Chunk(cmds, writeBackRun) {
		if err := sy.conn.Run(saveScript, run...); err != nil {
			return err
		}
	}
	return nil
}

func (sy *syncer) sweep() {
	for {
		cmd := sweepScript.Cmd(sy.keys(""))
		if sy.conn.Run(sweepScript, cmd) != nil || cmd.Val() == int64(0) {
			return
		}
	}
}
