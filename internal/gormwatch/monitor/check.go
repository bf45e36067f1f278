package monitor

import (
	"context"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
)

const (
	// The pause between two checks is checkEvery, or restFactor times the length of the last check if that is more.
	checkEvery = time.Second
	restFactor = 20
	// A statement waits for a check up to callerWait, and up to 1/callerShare of the time that it has left.
	callerWait  = 2 * time.Second
	callerShare = 8
	// backgroundWait bounds a check that nobody waits for.
	backgroundWait = time.Minute
	// Where the stamp is not exact, the schema is read again after a tenth of the time since the stamp last
	// changed, and at least every rereadEvery.
	rereadEvery = 30 * time.Second
	// replicaFor is how long, at least, a pool counts as a replica's after one of its connections was.
	replicaFor = 5 * time.Second
)

// Check reads the schema now, if it has changed and access allows a connection. The queries run on a context of
// their own: the caller's only shortens the wait, and none of its values reach the driver.
func (d *Database) Check(caller context.Context, access Access) { d.checkFor(caller, access, false) }

// checkFor is Check, and checks the session too if withSession is true.
func (d *Database) checkFor(caller context.Context, access Access, withSession bool) {
	if access == Never || !d.Rows.Dialect.IsKnown() {
		return
	}
	if time.Now().UnixMilli() < d.retryAt.Load() || !d.mayConnect(access) {
		return
	}
	d.start()
	timeout := callerWait
	if deadline, ok := caller.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/callerShare)
	}
	ctx, cancel := context.WithTimeout(d.monitor.cfg.Tasks.Context(), timeout)
	defer cancel()
	d.check(ctx, withSession)
}

// mayConnect reports whether a check with this access may take a connection from the pool now.
func (d *Database) mayConnect(access Access) bool {
	if d.db == nil {
		return access == Wait
	}
	stats := d.db.Stats()
	if d.inMemory.Load() && stats.MaxOpenConnections != 1 { // a second connection may be to an empty database
		return stats.InUse == 0
	}
	return access == Wait || stats.MaxOpenConnections == 0 || stats.InUse < stats.MaxOpenConnections
}

// run checks the database in the background, until the cache or the main pool is closed.
func (d *Database) run() {
	pause := checkEvery
	for d.rest(pause) {
		if d.monitor.Closed() {
			return
		}
		if !d.allowsSecondConnection() {
			continue
		}
		if d.skipIfIdle() {
			continue
		}
		took := d.poll()
		pause = max(checkEvery, restFactor*took)
		d.dueAt.Store(time.Now().Add(pause + checkEvery).UnixMilli())
	}
}

// poll makes one background check of the schema and the session, and then tries to end any doubt about the session.
// It returns how long the check took.
func (d *Database) poll() (took time.Duration) {
	d.polling <- struct{}{}
	defer func() { <-d.polling }()
	if d.monitor.paused.Load() {
		return 0
	}
	ctx, cancel := context.WithTimeout(d.monitor.cfg.Tasks.Context(), backgroundWait)
	defer cancel()
	defer d.clearDoubt(ctx)
	return d.check(ctx, true)
}

// rest waits for the next check, and reports false if the cache has been closed. Meanwhile it keeps retrying
// recordOpening, if that has failed.
func (d *Database) rest(pause time.Duration) bool {
	const retryEvery = 20 * time.Millisecond
	tasks := d.monitor.cfg.Tasks
	for ; pause > 0 && d.monitor.unsettled.Load() > 0; pause -= retryEvery {
		if !tasks.Sleep(retryEvery) {
			return false
		}
		d.turn <- struct{}{}
		d.recordOpening()
		<-d.turn
	}
	return tasks.Sleep(pause)
}

// check brings the schema up to date, and the session too if asked. It returns how long the database took.
func (d *Database) check(ctx context.Context, withSession bool) (took time.Duration) {
	if d.isOwn && !d.foundContextKeys.Load() {
		d.findContextKeys(ctx)
	}
	conn, release, err := d.connect(ctx)
	if err != nil {
		d.retryAt.Store(time.Now().Add(checkEvery).UnixMilli())
		return 0
	}
	defer release()
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
	case <-ctx.Done():
		return 0
	}
	began := time.Now()
	if withSession || d.session.first == nil {
		err = d.checkSession(ctx, conn)
	}
	if err == nil {
		err = d.checkSchema(ctx, conn)
	}
	d.noteOutcome(err)
	if err != nil {
		return 0
	}
	return min(time.Since(began), rereadEvery/restFactor)
}

// noteOutcome sets the times for the next check by the result of this one, and warns once if the schema has never
// been read.
func (d *Database) noteOutcome(err error) {
	if err == nil {
		d.warnedOfFailure = false
		d.retryAt.Store(0)
		d.dueAt.Store(max(d.dueAt.Load(), time.Now().Add(2*checkEvery).UnixMilli()))
		return
	}
	d.retryAt.Store(time.Now().Add(checkEvery).UnixMilli())
	if !d.Known() && !d.warnedOfFailure && !errors.Is(err, context.Canceled) {
		d.warnedOfFailure = true
		d.monitor.cfg.Logger.Warn("ginshield: the database's schema cannot be read; "+
			"until it can, nothing is cached, and a write invalidates every table", "error", err)
	}
}

// connect takes one connection from the pool. A check calls it before taking the turn, so that the holder of the
// turn never waits for the pool while others wait for the turn.
func (d *Database) connect(ctx context.Context) (_ gorm.ConnPool, release func(), _ error) {
	if d.db == nil {
		return d.pool, func() {}, nil
	}
	conn, err := d.db.Conn(ctx)
	return conn, func() { _ = conn.Close() }, err // Close only returns the connection to the pool
}

// checkSchema reads the schema again, unless the stamp shows that the last one still holds. The caller holds the
// turn.
func (d *Database) checkSchema(ctx context.Context, conn gorm.ConnPool) error {
	altered := d.altered.Load()
	now := time.Now()
	stamp, exact, err := dbschema.Stamp(ctx, conn, d.Rows.Dialect)
	if err != nil && ctx.Err() != nil {
		return err
	}
	if stamp != d.stamp || d.movedAt.IsZero() {
		d.movedAt = now
	}
	// A stamp that is not exact changes when DDL starts, so the DDL may have finished since the last read.
	rereadAfter := min(max(now.Sub(d.movedAt)/10, checkEvery/2), rereadEvery)
	mayHaveFinished := (!exact || err != nil) && now.Sub(d.readAt) > rereadAfter
	if stamp == d.stamp && !mayHaveFinished && d.Current() != nil {
		d.recordAgain()
		return nil
	}
	d.databases = d.usage.wanted(d.databases)
	request := dbschema.Request{Dialect: d.Rows.Dialect, Databases: d.databases, Uniform: d.isUniform()}
	next, err := dbschema.Read(ctx, conn, request)
	if err != nil {
		return err
	}
	d.stamp, d.readAt = stamp, now
	d.adopt(next)
	d.readAfter.Store(altered)
	return nil
}
