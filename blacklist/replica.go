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

	"github.com/ginshield/ginshield/internal/feed"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/link"
)

const (
	checkEvery   = 250 * time.Millisecond
	startWait    = 10 * time.Second
	writeBackRun = 100 // records to a pipeline
)

// replica keeps the mirror and the record in Redis equal. The feed carries
// each change. Whenever either side may have missed one, reconcile compares
// them whole and gives each what it lacks.
type replica struct {
	owner    *Blacklist
	link     *link.Link
	base     string
	feed     *feed.Feed
	follower *feed.Follower

	behind atomic.Bool // a reconcile is due

	mu      sync.Mutex // guards the fields below
	epoch   string     // marks the record that the last reconcile saw; lost with it
	outages uint64
	wanted  map[string]record // lists heard of and not yet fetched, by source
}

func newReplica(owner *Blacklist, l *link.Link) *replica {
	r := &replica{owner: owner, link: l, base: l.Prefix + ":{bans}", wanted: map[string]record{}}
	r.feed = feed.New(l, r.base)
	r.follower = r.feed.Follow(func(event string) {
		field, stored, _ := strings.Cut(event, "\n")
		r.receive(field, stored)
	}, r.reconcile)
	return r
}

func (r *replica) start(ctx context.Context) {
	r.owner.running.Go(func() { r.follower.Run(ctx) })
	for deadline := time.Now().Add(startWait); r.link.Up() && r.follower.Position() == "" && time.Now().Before(deadline); {
		r.follower.Await("", checkEvery/10)
	}
	r.fetchLists()
	r.owner.every(ctx, checkEvery, r.check)
	r.owner.every(ctx, checkEvery/5, r.fetchLists)
	r.owner.every(ctx, sweepEvery, r.sweep)
	r.owner.every(ctx, sweepEvery/5, r.restoreLists)
}

func (r *replica) recordsKey() string { return r.base + ":records" }

func (r *replica) keys(field string) []string {
	return r.feed.Keys(r.recordsKey(), r.base+":expiry", r.base+":automatic", r.base+":strikes:"+keytext.Digest(field))
}

func (r *replica) receive(field, stored string) {
	rec, ok := parseRecord(stored)
	if !ok {
		return
	}
	if source, isList := strings.CutPrefix(field, listField); isList {
		r.want(source, rec)
		return
	}
	s, err := ParseSubject(field)
	if err != nil {
		return
	}
	if rec.version > r.owner.mirror.record(s).version && r.follower.Position() != "" {
		r.owner.prepareLift(s, rec)
	}
	if r.owner.mirror.merge(s, rec) {
		r.owner.strikes.restart(s, rec)
	}
}

// save stores an operator's action. If Redis has a newer record, from an
// instance whose clock is ahead, the action is still the later one and outbids it.
func (r *replica) save(field string, rec record) (record, error) {
	for range 5 {
		cmd := saveScript.Cmd(r.keys(field), field, rec.String())
		if err := r.link.Run(saveScript, cmd); err != nil {
			return rec, r.notStored(err)
		}
		stored, _ := cmd.Text()
		standing, ok := parseRecord(stored)
		if !ok {
			return rec, fmt.Errorf("blacklist: Redis holds a record of %q in an unknown format", field)
		}
		if standing == rec {
			return rec, nil
		}
		rec = rec.after(standing)
	}
	return rec, r.notStored(errors.New("other instances keep changing the same subject"))
}

func (r *replica) notStored(cause error) error {
	r.behind.Store(true)
	return fmt.Errorf("%w: %w", ErrNotStored, cause)
}

// check notices unsent changes, and a record that was evicted without its feed.
func (r *replica) check() {
	cmd := link.Cmd(1, "hget", r.recordsKey(), epochField)
	if r.link.Do(cmd) != nil {
		return
	}
	epoch, _ := cmd.Text()
	r.mu.Lock()
	lost := epoch != r.epoch || r.link.Outages() != r.outages // a failover may drop a ban that no follower has seen
	r.outages = r.link.Outages()
	r.mu.Unlock()
	if lost || r.behind.Load() {
		_ = r.reconcile() // a failure leaves it due
	}
}

func (r *replica) reconcile() (err error) {
	r.behind.Store(false)
	defer func() { r.behind.CompareAndSwap(false, err != nil) }()
	epoch := epochScript.Cmd([]string{r.recordsKey()}, epochField, keytext.Random())
	if err := r.link.Run(epochScript, epoch); err != nil {
		return err
	}
	stored, err := r.scan()
	if err != nil {
		return err
	}
	if err := r.writeBack(stored); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.epoch, _ = epoch.Text()
	return nil
}

// scan merges every stored record into the mirror, and returns them by field.
func (r *replica) scan() (map[string]record, error) {
	stored := map[string]record{}
	for cursor := uint64(0); ; {
		cmd := r.link.Build().HScan(context.Background(), r.recordsKey(), cursor, "", 1000)
		if err := r.link.Aside(0, cmd); err != nil {
			return nil, err
		}
		var page []string
		page, cursor = cmd.Val()
		for pair := range slices.Chunk(page, 2) {
			stored[pair[0]], _ = parseRecord(pair[1])
			r.receive(pair[0], pair[1])
		}
		if cursor == 0 {
			return stored, nil
		}
	}
}

func (r *replica) writeBack(stored map[string]record) error {
	var cmds []*redis.Cmd
	lacks := func(field string, rec record) bool {
		lacking := !rec.expired() && (stored[field].version < rec.version || stored[field].expired())
		if lacking {
			cmds = append(cmds, saveScript.Cmd(r.keys(field), field, rec.String()))
		}
		return lacking
	}
	records, lists := r.owner.mirror.snapshot()
	for s, rec := range records {
		lacks(s.String(), rec)
	}
	if err := r.runAll(cmds); err != nil {
		return err
	}
	for _, l := range lists {
		if cmds = nil; lacks(listField+l.source, l.record) {
			if err := r.withChunks(l, stored[listField+l.source], func() error { return r.runAll(cmds) }); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *replica) runAll(cmds []*redis.Cmd) error {
	for run := range slices.Chunk(cmds, writeBackRun) {
		if err := r.link.Run(saveScript, run...); err != nil {
			return err
		}
	}
	return nil
}

func (r *replica) sweep() {
	for {
		cmd := sweepScript.Cmd(r.keys(""))
		if r.link.Run(sweepScript, cmd) != nil || cmd.Val() == int64(0) {
			return
		}
	}
}
