package cache

import (
	"strings"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/sealed"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

const (
	// saveEvery is the number of messages between two snapshots. The feed keeps more than twice as many.
	saveEvery = 4000
	// logFormat is a position in the feed, a space, and a log's snapshot as of there.
	logFormat sealed.Format = 1
	logLife                 = 29 * 24 * time.Hour // as long as any entry's
)

// changeLog keeps a depend.Log equal to the feed.
//
// An entry can be judged only by a log that reaches back to its load. A new
// instance that began with an empty one would miss on every entry that the fleet
// has. So before the feed drops old messages, one instance saves its log in Redis.
// A new instance, or one that has missed messages, loads that and replays the rest.
type changeLog struct {
	feed    *Feed
	tasks   *background.Group
	log     atomic.Pointer[depend.Log]
	savedAt atomic.Uint64 // the feed's count at the last snapshot
}

func (cl *changeLog) key() string { return cl.feed.conn.Prefix + ":changelog" }

// apply takes any event, from the feed or from this instance.
func (cl *changeLog) apply(e invalidate.Event) {
	applyTo(cl.log.Load(), e)
	count, savedAt := cl.feed.count.Load(), cl.savedAt.Load()
	if e.Kind == invalidate.LogSaved {
		cl.savedAt.Store(count)
	} else if cl.feed.conn != nil && count >= savedAt+saveEvery && cl.savedAt.CompareAndSwap(savedAt, count) {
		cl.tasks.Go(cl.save)
	}
}

func applyTo(log *depend.Log, e invalidate.Event) {
	switch e.Kind {
	case invalidate.Writing:
		log.Open(e.Change())
	case invalidate.Written:
		_, _, change := e.Change()
		log.Record(e.At, change)
	case invalidate.Finished:
		log.Close(e.Scope)
	}
}

// save stores a snapshot, unless another instance is doing so. If it fails, a new
// instance may have a few more misses.
func (cl *changeLog) save() {
	conn, key := cl.feed.conn, cl.key()
	at, log := cl.feed.follower.Position(), cl.log.Load() // in this order, so that the log has all up to there
	lock := []store.Op{{Verb: store.Add, Key: key + ":lock", Value: keytext.Random(), TTL: time.Second}}
	if at == "" || log.Empty() || (store.Redis{Conn: conn}).Apply(lock) != nil || lock[0].Current != lock[0].Value {
		return
	}
	snapshot := logFormat.Seal(key, log.AppendSnapshot(append(sealed.Start(0), at+" "...)))
	if conn.Aside(0, redisconn.Cmd(1, "set", key, snapshot, "px", logLife.Milliseconds())) == nil {
		_ = cl.feed.tell(invalidate.LogSaved, "") // otherwise another instance saves one too
	}
}

// rebuild replaces the log with the one that reaches back furthest, and forward to head at least.
func (cl *changeLog) rebuild(head stream.ID) {
	for _, start := range []func() (*depend.Log, stream.ID){cl.fromSnapshot, cl.fromOldestMessage} {
		log, at := start()
		replayed := uint64(0)
		apply := decoded(func(e invalidate.Event) { applyTo(log, e) })
		count := func(id stream.ID, message string) { replayed++; apply(id, message) }
		if at != "" && cl.feed.stream.Replay(cl.tasks.Context(), at, count) == nil {
			cl.log.Store(log)
			cl.feed.count.Add(replayed) // they count towards the next snapshot
			return
		}
	}
	cl.log.Store(depend.NewLog(positionOf(head), invalidate.IntentTTL))
}

func (cl *changeLog) fromSnapshot() (*depend.Log, stream.ID) {
	cmd := redisconn.Cmd(1, "get", cl.key())
	if cl.feed.conn.Aside(0, cmd) != nil {
		return nil, ""
	}
	stored, _ := cmd.Text()
	body, _ := logFormat.Open(cl.key(), stored) // one that is corrupt is empty, and so has no position
	at, snapshot, _ := strings.Cut(body, " ")
	return depend.RestoreLog(snapshot, invalidate.IntentTTL), stream.ID(at)
}

func (cl *changeLog) fromOldestMessage() (*depend.Log, stream.ID) {
	at, _ := cl.feed.stream.Oldest(cl.tasks.Context()) // empty on an error
	return depend.NewLog(positionOf(at), invalidate.IntentTTL), at
}
