package feed

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// An entry can be judged only by a log that reaches back to its load. A new instance that began
// with an empty one would miss on every entry that the fleet has. So before the feed drops old messages,
// one instance saves its log. A new instance, or one that has missed messages, loads that and replays the rest.

const (
	// saveEvery is the number of messages between two snapshots. The feed keeps more than twice as many.
	saveEvery = 4000
	logLife   = 29 * 24 * time.Hour // as long as any entry's
)

// applyTo takes the events of one message.
func applyTo(log *depend.Log, at depend.Position, events ...Event) {
	log.Apply(at, func(u depend.Update) {
		for _, e := range events {
			switch e := e.(type) {
			case Begin:
				u.Open(e.Opening)
			case End:
				u.Close(e.Intent)
			case Cancel:
				u.Cancel(e.Intent)
			case Reset:
				u.Reset(e.Incarnation)
			}
		}
	})
}

func (f *Feed) logKey() string { return f.conn.Prefix + ":log" }

// saveLog stores a snapshot, unless another instance is doing so. If it fails, a new instance may have a few more
// misses.
func (f *Feed) saveLog() {
	store.Exclusively(store.Redis{Conn: f.conn}, f.logKey()+":saving", func() time.Duration {
		s := Snapshot{Key: f.logKey(), Life: logLife, Position: f.Position()}
		log := f.view.Load().log // after the position, so that it has all up to there
		if s.Position != "" && f.Save(f.cfg.Tasks.Context(), s, slices.Chunk(log.Snapshot(), ChunkBytes)) == nil {
			_ = f.Send(LogSaved{}) // otherwise another instance saves one too
		}
		return time.Second / 2
	})
}

// resynchronise starts afresh at the feed's head, when any event may have been missed.
func (f *Feed) resynchronise(head stream.ID) error {
	ctx := f.cfg.Tasks.Context()
	oldest, err := f.stream.Oldest(ctx)
	if err != nil {
		return err
	}
	switch {
	case !f.started:
	case positionOf(oldest) <= f.view.Load().log.Position(): // the stream has not just been trimmed past this instance
		f.cfg.Heartbeat.ReportLoss()
	default:
		f.cfg.Heartbeat.Doubt()
	}
	f.listener.Missed()

	log, err := f.logFromSnapshot(ctx)
	if err != nil {
		log, err = f.replayInto(ctx, depend.NewLog(positionOf(oldest)), oldest)
	}
	if err != nil {
		log = depend.NewLog(positionOf(head))
	}
	if err := f.readState(log); err != nil {
		return err
	}
	f.setLog(log)
	f.started = true
	return nil
}

func (f *Feed) logFromSnapshot(ctx context.Context) (*depend.Log, error) {
	s, err := f.Find(f.logKey())
	if err != nil {
		return nil, err
	}
	var encoded strings.Builder
	for i := range s.Chunks {
		chunk, err := f.Chunk(s, i)
		if err != nil {
			return nil, err
		}
		encoded.WriteString(chunk)
	}
	log, err := depend.RestoreLog(encoded.String(), positionOf(s.Position))
	if err != nil {
		return nil, err
	}
	return f.replayInto(ctx, log, s.Position)
}

// replayInto may go past the place where the follower goes on. Events that are applied twice, in order, do no harm.
func (f *Feed) replayInto(ctx context.Context, log *depend.Log, from stream.ID) (*depend.Log, error) {
	last := log.Position()
	err := f.Replay(ctx, from, func(at depend.Position, e Event) {
		applyTo(log, at, e)
		if at != last {
			last = at
			f.unsaved.Add(1)
		}
	})
	return log, err
}

// readState gives a log the incarnation and the open intents, which may be older than all that it has replayed.
func (f *Feed) readState(log *depend.Log) error {
	cmd := f.conn.Build().HGetAll(context.Background(), f.cfg.Heartbeat.Member.StateKey())
	if err := f.conn.Aside(0, cmd); err != nil {
		return err
	}
	for name, value := range cmd.Val() {
		var record invalidate.Report
		intent, isIntent := strings.CutPrefix(name, intentField)
		switch {
		case name == fleet.IncarnationField:
			applyTo(log, 0, Reset{Incarnation: value})
		case isIntent && reports.Decode(value, &record) == nil:
			record.Slow = true
			applyTo(log, 0, beginEvents(intent, record)...)
		}
	}
	return nil
}

// EndOrphans ends the intents that have been open for long, and that nobody else will: their writer is
// gone, or is this instance and knows nothing of them. All that they name counts as changed.
func (f *Feed) EndOrphans(members []string, isOwnAndOpen func(intent string) bool) error {
	for _, intent := range f.oldIntents() {
		writer := intent[:max(strings.IndexAny(intent, "/#"), 0)]
		isOwn := writer == f.cfg.Heartbeat.Member.ID
		if isOwn && isOwnAndOpen(intent) || !isOwn && slices.Contains(members, writer) {
			continue
		}
		if err := f.endOrphan(intent); err != nil {
			return err
		}
	}
	return nil
}

func (f *Feed) oldIntents() []string {
	return f.view.Load().log.OpenSince(time.Now().Add(-fleet.Timeout))
}

func (f *Feed) endOrphan(intent string) error {
	cmd := redisconn.Cmd(1, "hget", f.cfg.Heartbeat.Member.StateKey(), intentField+intent)
	if err := f.conn.Do(cmd); err != nil {
		return err
	}
	var record invalidate.Report
	stored, err := cmd.Text()
	if errors.Is(err, redis.Nil) || reports.Decode(stored, &record) != nil {
		if !f.CatchUp() || !slices.Contains(f.oldIntents(), intent) { // another instance has ended it
			return nil
		}
		if err := f.Reset(fleet.ResetAll); err != nil { // Redis has lost its keys
			return err
		}
	}
	// A log that begins after the intent has, and reads the state after this, knows of it only from here.
	events := slices.Concat(beginEvents(intent, record), AddedEvents(record.Keys...), []Event{End{Intent: intent}})
	_, err = f.publish(invalidate.InBackground, events, field{name: intentField + intent})
	return err
}
