package feed

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// An entry can be judged only by a log that reaches back to its load. A new instance that began with an empty log
// would miss on every entry that the fleet has. So before the feed drops old messages, one instance saves a
// snapshot of its log. A new instance, or one that has missed messages, loads the snapshot and replays the feed
// from there.

const (
	// saveEvery is the number of messages between two snapshots. The feed keeps more than twice as many.
	saveEvery = 4000
	logLife   = 29 * 24 * time.Hour // the TTL of a snapshot, which is as long as any entry's
)

// applyTo applies the events of one message to a log, all at once.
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
	const pause = time.Second / 2
	store.Exclusively(store.Redis{Conn: f.conn}, f.logKey()+":saving", func() time.Duration {
		s := Snapshot{Key: f.logKey(), Life: logLife, Position: f.Position()}
		if s.Position == "" {
			return pause
		}
		log := f.view.Load().Log // read after the position, so that it has every event up to there
		if err := f.Save(f.cfg.Tasks.Context(), s, slices.Chunk(log.Snapshot(), ChunkBytes)); err == nil {
			_ = f.Send(LogSaved{}) // after a failure, another instance saves a snapshot too
		}
		return pause
	})
}

// resynchronise builds a new log. The follower calls it at the start, and whenever events may have been missed,
// and then goes on from head. The log is the best that can be had: the snapshot with the feed since, or else all
// that the feed still holds, or else an empty log that begins at head.
func (f *Feed) resynchronise(head stream.ID) error {
	ctx := f.cfg.Tasks.Context()
	oldest, err := f.stream.Oldest(ctx)
	if err != nil {
		return err
	}
	switch {
	case !f.started: // a new instance has missed nothing
	case positionOf(oldest) <= f.view.Load().Position(): // trimming does not explain the gap, so Redis has lost data
		f.cfg.Heartbeat.ReportLoss()
	default:
		f.cfg.Heartbeat.Doubt()
	}
	f.dispatch(0, Reset{})

	log, err := f.logFromSnapshot(ctx)
	if err != nil {
		log, err = f.replayInto(ctx, depend.NewLog(positionOf(oldest)), oldest)
	}
	if err != nil {
		log = depend.NewLog(positionOf(head))
	}
	if err := f.applyState(log); err != nil {
		return err
	}
	f.setLog(log)
	f.started = true
	f.cfg.Heartbeat.Wake() // to tell the other instances of the new position
	return nil
}

// logFromSnapshot restores the saved log, and replays the feed since its snapshot.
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

// replayInto applies the events after from to a log, and returns that log. It may go past the position from which
// the follower goes on. That is harmless, since a log may be given events twice, as long as they are in order.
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

// applyState gives a new log and the catalog what the state hash holds: the incarnation, the open intents and the
// needs. Those may be older than every event that the log has replayed.
func (f *Feed) applyState(log *depend.Log) error {
	s, err := f.readState()
	applyTo(log, 0, Reset{Incarnation: s.incarnation})
	for intent, record := range s.intents {
		record.Slow = true
		applyTo(log, 0, beginEvents(intent, record)...)
	}
	f.cfg.Needs.Doubt(s.incarnation)
	f.cfg.Needs.Declared(0, slices.Collect(maps.Keys(s.needs))...) // in one call, to build the catalog once
	for need, at := range s.needs {
		f.cfg.Needs.Declared(at, need)
	}
	return err
}
