package monitor

import (
	"context"
	"database/sql"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// A setting belongs to one connection, and a pool hands out any connection. So after "SET search_path = b"
// nobody knows what a later query will read, and the pool is in doubt: nothing is cached or served.
// The doubt ends when every connection, at a moment when all are idle, is found to be as at the start.

const (
	// compareWait bounds the time for which the pool's connections are held to compare them.
	compareWait = 250 * time.Millisecond
	// maxComparePause bounds the pause after a comparison that finds a difference. The pause doubles each time.
	maxComparePause = time.Minute
)

// session is what is known of a pool's connections.
type session struct {
	first *dbschema.Session // guarded by the turn; nil until it has been read

	// doubts counts the events that may have changed a session. A load's result is cached only if the count stays
	// the same throughout the load.
	doubts  atomic.Uint64
	inDoubt atomic.Bool

	mu       sync.Mutex // guards the fields below, and changes of doubts and inDoubt
	changing int        // statements in progress that may change a session
	forGood  bool       // the doubt never ends, since a comparison would not show the change
	pause    time.Duration
	nextTry  time.Time
}

// Epoch returns a number that changes whenever a session may have changed. ok is false while the pool is in doubt.
func (d *Database) Epoch() (epoch uint64, ok bool) {
	return d.session.doubts.Load(), !d.session.inDoubt.Load()
}

// isUniform reports whether every connection of the pool is believed to have the first one's session.
func (d *Database) isUniform() bool {
	return !d.session.inDoubt.Load() && !d.monitor.contextChooses.Load()
}

// Configuring puts the pool in doubt if a statement may change its connection's session: by a setting, or by a
// temporary table that hides a real one. It must be called before the statement, and end after it. settings and
// temporary are as in sqlscan.Control.
func (d *Database) Configuring(settings, temporary []string) (end func()) {
	s := d.Last()
	isRealTable := func(name string) bool { return len(s.Named(name)) > 0 }
	hides := len(temporary) > 0 && (s == nil || slices.ContainsFunc(temporary, isRealTable))
	if !hides && !dbschema.ChangesSession(d.Rows.Dialect, settings) {
		return func() {}
	}
	d.doubt(+1, hides && d.Rows.Dialect == sqlscan.MySQL) // MySQL does not list temporary tables
	return func() { d.doubt(-1, false) }
}

// doubt puts the pool in doubt. changing is added to the count of statements in progress that may change a session.
// If forGood is true, the doubt never ends.
func (d *Database) doubt(changing int, forGood bool) {
	s := &d.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.doubts.Add(1)
	s.changing += changing
	s.forGood = s.forGood || forGood
	wasInDoubt := s.inDoubt.Swap(true)
	if wasInDoubt || !d.isOwn {
		return
	}
	d.monitor.doubted.Add(1)
	d.altered.Add(1)
	if s.pause == 0 {
		d.monitor.cfg.Logger.Warn("ginshield: a connection's role, settings or temporary tables have changed, " +
			"so this instance caches nothing " +
			"until all are as at the start; put such settings in the connection string")
	}
}

// checkSession reads a connection's session, and puts the pool in doubt if that differs from the first one read. It
// also notes the database's identity, and whether it is a replica. The caller holds the turn.
func (d *Database) checkSession(ctx context.Context, conn gorm.ConnPool) error {
	now, err := dbschema.ReadSession(ctx, conn, d.Rows.Dialect)
	if err == nil && d.identity == "" && d.monitor.cfg.Store != nil && d.isOwn {
		d.identity, err = dbschema.Identity(ctx, conn, d.Rows.Dialect)
	}
	if err != nil {
		return err
	}
	if d.session.first == nil {
		d.session.first = &now
		d.databases = []string{now.Database}
		d.inMemory.Store(now.InMemory)
	}
	if now.Replica {
		d.replicaUntil.Store(max(d.replicaUntil.Load(), time.Now().Add(replicaFor).UnixMilli()))
	} else if time.Now().UnixMilli() > d.replicaUntil.Load() {
		d.replicaUntil.Store(0)
	}
	if !d.isAsAtFirst(now) && d.isUniform() {
		d.doubt(0, false)
		if d.Known() { // the session was changed unseen, so its answers may have been cached
			d.monitor.cfg.Invalidate([]string{fleet.AnyTable}, false)
		}
	}
	return nil
}

// Compare puts the pool in doubt if conn, one of its connections, no longer has the session that was read at the
// start. It may be called only once the schema is Known.
func (d *Database) Compare(ctx context.Context, conn gorm.ConnPool) {
	if !d.isOwn || !d.isUniform() {
		return
	}
	if now, err := dbschema.ReadSession(ctx, conn, d.Rows.Dialect); err == nil && !d.isAsAtFirst(now) {
		d.doubt(0, false)
	}
}

func (d *Database) isAsAtFirst(s dbschema.Session) bool {
	return s.Digest == d.session.first.Digest && !s.Unfit
}

// compareConnections runs at the start, and puts the pool in doubt if the program has already changed a setting on
// some of the idle connections.
func (d *Database) compareConnections(ctx context.Context) {
	if d.Known() && d.db != nil && !d.inMemory.Load() && d.db.Stats().Idle > 1 {
		if _, differs := d.compareIdle(ctx); differs {
			d.doubt(0, false)
		}
	}
}

// clearDoubt ends the doubt if every connection is idle, and has the session that was read at the start.
func (d *Database) clearDoubt(ctx context.Context) {
	s := &d.session
	s.mu.Lock()
	epoch := s.doubts.Load()
	due := s.inDoubt.Load() && s.changing == 0 && !s.forGood && time.Now().After(s.nextTry)
	s.mu.Unlock()
	if !due || !d.Known() || d.db == nil || d.db.Stats().InUse > 0 {
		return
	}
	all, differs := d.compareIdle(ctx)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.pause = min(max(2*s.pause, checkEvery/2), maxComparePause)
	if differs {
		s.nextTry = time.Now().Add(s.pause)
	}
	if all && !differs && s.doubts.Load() == epoch {
		d.altered.Add(1)
		s.inDoubt.Store(false)
		d.monitor.doubted.Add(-1)
		d.monitor.cfg.Logger.Info("ginshield: every connection is as at the start; caching again")
	}
}

// compareIdle takes the idle connections out of the pool one by one, and compares each session with the first. all
// is true if it has compared every connection of the pool, and differs if it has found a difference.
func (d *Database) compareIdle(ctx context.Context) (all, differs bool) {
	ctx, cancel := context.WithTimeout(ctx, compareWait)
	defer cancel()
	var held []*sql.Conn
	defer func() {
		for _, conn := range slices.Backward(held) { // backwards, so that the pool keeps its order
			_ = conn.Close()
		}
	}()
	for d.db.Stats().Idle > 0 {
		conn, err := d.db.Conn(ctx)
		if err != nil {
			return false, false
		}
		held = append(held, conn)
		session, err := dbschema.ReadSession(ctx, conn, d.Rows.Dialect)
		if err != nil || !d.isAsAtFirst(session) {
			return false, err == nil
		}
	}
	return d.db.Stats().OpenConnections == len(held), false
}
