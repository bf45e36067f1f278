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
		log := f.view.Load().Log // after the position, so that it has all up to there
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
	case positionOf(oldest) <= f.view.Load().Position(): // the stream has not just been trimmed past this instance
		f.cfg.Heartbeat.ReportLoss()
	default:
		f.cfg.Heartbeat.Doubt()
	}
	f.hear(0, Reset{})

	log, err := f.logFromSnapshot(ctx)
	if err != nil {
		log, err = f.replayInto(ctx, depend.NewLog(positionOf(oldest)), oldest)
	}
	if err != nil {
		log = depend.NewLog(positionOf(head))
	}
	if err := f.takeState(log); err != nil {
		return err
	}
	f.setLog(log)
	f.started = true
	f.cfg.Heartbeat.Wake() // to tell of the new position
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

// replayInto may go past the place where the follower goes on. A log may take events twice, in order.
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

// takeState learns what may be older than all that a log has replayed.
func (f *Feed) takeState(log *depend.Log) error {
	s, err := f.readState()
	applyTo(log, 0, Reset{Incarnation: s.incarnation})
	for intent, record := range s.intents {
		record.Slow = true
		applyTo(log, 0, beginEvents(intent, record)...)
	}
	f.cfg.Needs.Doubt(s.incarnation)
	f.cfg.Needs.Declared(0, slices.Collect(maps.Keys(s.needs))...) // which builds the catalog once
	for need, at := range s.needs {
		f.cfg.Needs.Declared(at, need)
	}
	return err
}
