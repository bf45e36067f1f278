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

// A setting belongs to one connection, and a pool hands out any. So after "SET search_path = b"
// nobody knows what a later query will read, and the pool is in doubt: nothing is cached or served.
// The doubt ends when every connection, at a moment when all are idle, is found to be as at the start.

const (
	// compareWait bounds the time for which the pool's connections are held to compare them.
	compareWait = 250 * time.Millisecond
	// maxComparePause bounds the pause between two comparisons that fail, which doubles.
	maxComparePause = time.Minute
)

// session is what is known of a pool's connections.
type session struct {
	first *dbschema.Session // guarded by the turn; nil until it has been read

	// doubts counts the causes of doubt. A load is good only if it stays the same throughout.
	doubts  atomic.Uint64
	inDoubt atomic.Bool

	mu       sync.Mutex // guards the fields below, and changes of the two above
	changing int        // statements in progress that may change a session
	forGood  bool       // the change is one that a comparison would not show
	pause    time.Duration
	nextTry  time.Time
}

// Epoch returns a number that changes when a session may have, and false while the pool is in doubt.
func (d *Database) Epoch() (epoch uint64, ok bool) {
	return d.session.doubts.Load(), !d.session.inDoubt.Load()
}

func (d *Database) isUniform() bool {
	return !d.session.inDoubt.Load() && !d.monitor.contextChooses.Load()
}

// Configuring is called before a statement, and end after it. Settings is as in sqlscan.Control.
func (d *Database) Configuring(settings, temporary []string) (end func()) {
	s := d.Last()
	hides := len(temporary) > 0 && (s == nil || slices.ContainsFunc(temporary, func(name string) bool { return len(s.Named(name)) > 0 }))
	if !hides && !dbschema.ChangesSession(d.Rows.Dialect, settings) {
		return func() {}
	}
	d.doubt(+1, hides && d.Rows.Dialect == sqlscan.MySQL) // which does not list temporary tables
	return func() { d.doubt(-1, false) }
}

func (d *Database) doubt(changing int, forGood bool) {
	s := &d.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.doubts.Add(1)
	s.changing, s.forGood = s.changing+changing, s.forGood || forGood
	if s.inDoubt.Swap(true) || !d.isOwn {
		return
	}
	d.monitor.doubted.Add(1)
	d.altered.Add(1)
	if s.pause == 0 {
		d.monitor.cfg.Logger.Warn("ginshield: a connection's role, settings or temporary tables have changed, so this instance caches nothing " +
			"until all are as at the start; put such settings in the connection string")
	}
}

// checkSession compares one connection with the first. The caller holds the turn.
func (d *Database) checkSession(ctx context.Context, conn gorm.ConnPool) error {
	now, err := dbschema.ReadSession(ctx, conn, d.Rows.Dialect)
	if err == nil && d.identity == "" && d.monitor.cfg.Store != nil && d.isOwn {
		d.identity, err = dbschema.Identity(ctx, conn, d.Rows.Dialect)
	}
	if err != nil {
		return err
	}
	if d.session.first == nil {
		d.session.first, d.databases = &now, []string{now.Database}
		d.inMemory.Store(now.InMemory)
	}
	if now.Replica {
		d.replicaUntil.Store(max(d.replicaUntil.Load(), time.Now().Add(replicaFor).UnixMilli()))
	} else if time.Now().UnixMilli() > d.replicaUntil.Load() {
		d.replicaUntil.Store(0)
	}
	if !d.isAsAtFirst(now) && d.isUniform() {
		d.doubt(0, false)
		if d.Known() { // it has been changed unseen, so its answers may have been stored
			d.monitor.cfg.Invalidate([]string{fleet.AnyTable}, false)
		}
	}
	return nil
}

// Compare puts the pool in doubt if one of its connections is no longer as at the start. The schema is Known.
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

// compareConnections finds, at the start, a setting that the program has already made on some of them.
func (d *Database) compareConnections(ctx context.Context) {
	if d.Known() && d.db != nil && !d.inMemory.Load() && d.db.Stats().Idle > 1 {
		if _, differs := d.compareIdle(ctx); differs {
			d.doubt(0, false)
		}
	}
}

// clearDoubt ends the doubt if it can.
func (d *Database) clearDoubt(ctx context.Context) {
	s := &d.session
	s.mu.Lock()
	epoch, due := s.doubts.Load(), s.inDoubt.Load() && s.changing == 0 && !s.forGood && time.Now().After(s.nextTry)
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

// compareIdle takes the idle connections out of the pool, one by one, and reports whether they were all that it has.
func (d *Database) compareIdle(ctx context.Context) (all, differs bool) {
	ctx, cancel := context.WithTimeout(ctx, compareWait)
	defer cancel()
	var held []*sql.Conn
	defer func() {
		for _, conn := range slices.Backward(held) { // which leaves them in their order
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
