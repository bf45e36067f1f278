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
	// checkEvery is how often catchUp looks whether a reconcile is due.
	checkEvery = 250 * time.Millisecond
	// Redis can lose data without an outage. A lost feed is then noticed within feedPeriod,
	// and a loss of only the hash of records within epochEvery.
	feedPeriod = 3 * time.Second
	epochEvery = 5 * time.Second
	// startWait is the longest that New waits for the first reconcile.
	startWait = 10 * time.Second
	// writeBackRun is how many records writeBack sends in one pipeline.
	writeBackRun = 100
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
	base     string          // starts the keys that the scripts use; its hash tag keeps them in one slot
	feed     *stream.Feed
	follower *stream.Follower

	reconcileDue atomic.Bool   // Redis and the mirror may differ
	outages      atomic.Uint64 // the connection's count of outages when catchUp last looked

	mu     sync.Mutex        // guards the fields below
	epoch  string            // the random id that the hash of records had at the last reconcile
	wanted map[string]record // by source, the records of lists whose chunks are not yet fetched
}

func newSyncer(owner *Blacklist, conn *redisconn.Conn) *syncer {
	sy := &syncer{
		owner:    owner,
		conn:     conn.Background(),
		requests: conn,
		base:     conn.Prefix + ":{bans}",
		wanted:   map[string]record{},
	}
	apply := func(_ stream.ID, event string) {
		field, stored, _ := strings.Cut(event, "\n")
		sy.receive(field, stored)
	}
	reset := func(stream.ID) error { return sy.reconcile() }
	sy.feed = stream.New(sy.conn, sy.base)
	sy.follower = sy.feed.Follow(feedPeriod, apply, reset)
	return sy
}

// start follows the feed, waits until the stored bans and lists are loaded unless Redis is down,
// and then starts the periodic work.
func (sy *syncer) start(ctx context.Context) {
	sy.owner.running.Go(func() { sy.follower.Run(ctx) })
	deadline := time.Now().Add(startWait)
	for sy.conn.Up() && sy.follower.Position() == "" && time.Now().Before(deadline) {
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

// keys returns the keys for a script about one field, in the order that luaRecords expects.
func (sy *syncer) keys(field string) []string {
	return sy.feed.Keys(sy.recordsKey(), sy.base+":expiry", sy.base+":automatic", sy.strikesKey(field))
}

func (sy *syncer) strikesKey(field string) string {
	return sy.base + ":strikes:" + keytext.Digest(field)
}

// receive applies a record from Redis, which has come over the feed or from a scan. Its field says
// whether it is about a list, a subscription, an exemption or a subject.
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
	isNewExemption := sy.owner.mirror.mergeExemption(s, rec)
	if isNewExemption && !isExemption {
		// Data in the older format has only the tombstone. A reconcile adds the exemption's own field.
		sy.reconcileDue.Store(true)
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

// save stores the record of an operator's action in Redis, and returns it with its final version.
// Redis may hold a higher version, from an instance whose clock is ahead. The action is still the
// later one, so save raises its version and tries again.
func (sy *syncer) save(field string, rec record) (record, error) {
	for range 5 {
		cmd := sy.saveCmd(field, rec)
		if err := sy.requests.Run(saveScript, cmd); err != nil {
			return rec, sy.notStored(err)
		}
		standing, err := standingRecord(cmd, field, rec)
		if err != nil || standing == rec {
			return rec, err
		}
		rec = rec.stampedAfter(standing)
	}
	return rec, sy.notStored(errors.New("other instances keep changing the same subject"))
}

// swap is a compare-and-swap: it stores next unless another instance has replaced expected. It
// returns the record that Redis holds afterwards, or next if there is an error.
func (sy *syncer) swap(field string, expected, next record) (record, error) {
	cmd := swapScript.Cmd(sy.keys(field), field, expected.String(), next.String())
	if err := sy.conn.Run(swapScript, cmd); err != nil {
		return next, err
	}
	return standingRecord(cmd, field, next)
}

// standingRecord returns the record that Redis holds, from the reply of saveScript or swapScript.
// If there is an error, it returns the record that was sent.
func standingRecord(cmd *redis.Cmd, field string, sent record) (record, error) {
	stored, _ := cmd.Text()
	standing, ok := parseRecord(stored)
	if !ok {
		return sent, fmt.Errorf("blacklist: Redis holds a record of %q in an unknown format", field)
	}
	return standing, nil
}

// notStored wraps cause in ErrNotStored, and schedules the reconcile that sends the change later.
func (sy *syncer) notStored(cause error) error {
	sy.reconcileDue.Store(true)
	return fmt.Errorf("%w: %w", ErrNotStored, cause)
}

// catchUp runs a reconcile if one is due, or if there has been an outage since it last looked. An
// outage may be a failover, which can drop a ban before any follower has seen it.
func (sy *syncer) catchUp() {
	if !sy.conn.Reachable() {
		return
	}
	outages := sy.conn.Outages()
	knownOutages := sy.outages.Swap(outages)
	if outages != knownOutages || sy.reconcileDue.Load() {
		_ = sy.reconcile() // if it fails, it stays due
	}
}

// checkEpoch schedules a reconcile if the hash of records has lost or changed its random id. That
// shows that Redis has evicted the hash, which the follower cannot notice while the feed is intact.
func (sy *syncer) checkEpoch() {
	cmd := redisconn.Cmd(1, "hget", sy.recordsKey(), epochField)
	if sy.conn.Do(cmd) != nil {
		return
	}
	epoch, _ := cmd.Text()
	sy.mu.Lock()
	defer sy.mu.Unlock()
	if epoch != sy.epoch {
		sy.reconcileDue.Store(true)
	}
}

// reconcile merges all of Redis's records into the mirror, and writes back those that Redis lacks.
// If it fails, another reconcile is due.
func (sy *syncer) reconcile() (err error) {
	sy.reconcileDue.Store(false)
	defer func() { sy.reconcileDue.CompareAndSwap(false, err != nil) }()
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
		if err := sy.conn.DoUnbatched(0, cmd); err != nil {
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

// writeBack sends Redis the mirror's exemptions, records and lists that are missing from stored,
// or that outrank what is there.
func (sy *syncer) writeBack(stored map[string]record) error {
	lacks := func(field string, rec record) bool { return !rec.expired() && rec.replaces(stored[field]) }
	var cmds []*redis.Cmd
	for s, rec := range sy.owner.mirror.allExemptions() {
		if field := exemptField + s.field(); lacks(field, rec) {
			cmds = append(cmds, sy.saveCmd(field, rec))
		}
	}
	records, lists := sy.owner.mirror.snapshot()
	for s, rec := range records {
		if field := s.field(); lacks(field, rec) {
			cmds = append(cmds, sy.saveCmd(field, rec))
		}
	}
	if err := sy.runAll(cmds); err != nil {
		return err
	}
	for _, l := range lists {
		field := listField + l.source
		if !lacks(field, l.record) {
			continue
		}
		storeRecord := func() error { return sy.conn.Run(saveScript, sy.saveCmd(field, l.record)) }
		if err := sy.uploadList(l, stored[field], storeRecord); err != nil {
			return err
		}
	}
	return nil
}

func (sy *syncer) saveCmd(field string, rec record) *redis.Cmd {
	return saveScript.Cmd(sy.keys(field), field, rec.String())
}

// runAll sends calls of saveScript, writeBackRun to a pipeline.
func (sy *syncer) runAll(cmds []*redis.Cmd) error {
	for run := range slices.Chunk(cmds, writeBackRun) {
		if err := sy.conn.Run(saveScript, run...); err != nil {
			return err
		}
	}
	return nil
}

// sweep removes the expired records from Redis, a batch at a time, until none is left or a call fails.
func (sy *syncer) sweep() {
	for {
		cmd := sweepScript.Cmd(sy.keys(""))
		err := sy.conn.Run(sweepScript, cmd)
		if err != nil || cmd.Val() == int64(0) {
			return
		}
	}
}
