package monitor

import (
	"context"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
)

const (
	// checkEvery is the pause between two checks, or restFactor times the length of the last if that is more.
	checkEvery = time.Second
	restFactor = 20
	// A statement waits up to callerWait for a check, or a callerShare of the time that it has left.
	callerWait  = 2 * time.Second
	callerShare = 8
	// backgroundWait bounds a check that nobody waits for.
	backgroundWait = time.Minute
	// Where the stamp is not exact, the schema is read again after a tenth of the time since the stamp moved, and after rereadEvery at most.
	rereadEvery = 30 * time.Second
	// replicaFor is how long, at least, a pool counts as a replica's after one of its connections was.
	replicaFor = 5 * time.Second
)

// Check reads the schema now, if it has changed. It does so on a context of its own, which has none of the caller's values.
func (d *Database) Check(caller context.Context, access Access) { d.checkFor(caller, access, false) }

func (d *Database) checkFor(caller context.Context, access Access, withSession bool) {
	if access == Never || !d.Rows.Dialect.IsKnown() || time.Now().UnixMilli() < d.retryAt.Load() || !d.mayConnect(access) {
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

func (d *Database) run() {
	for pause := checkEvery; d.rest(pause) && !d.monitor.Closed(); {
		if !d.allowsSecondConnection() || d.skipsCheck() {
			continue
		}
		pause = max(checkEvery, restFactor*d.poll())
		d.dueAt.Store(time.Now().Add(pause + checkEvery).UnixMilli())
	}
}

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

// rest waits for the next check. Meanwhile it keeps trying to bring the fleet's record up to date, if that has failed.
func (d *Database) rest(pause time.Duration) bool {
	const retryEvery = 20 * time.Millisecond
	tasks := d.monitor.cfg.Tasks
	for ; pause > 0 && d.monitor.unsettled.Load() > 0 && tasks.Sleep(retryEvery); pause -= retryEvery {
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
		d.monitor.cfg.Logger.Warn("ginshield: the database's schema cannot be read; until it can, nothing is cached, and a write invalidates every table", "error", err)
	}
}

// connect returns one connection. It comes before the turn, so that nobody waits for the pool while others wait for it.
func (d *Database) connect(ctx context.Context) (_ gorm.ConnPool, release func(), _ error) {
	if d.db == nil {
		return d.pool, func() {}, nil
	}
	conn, err := d.db.Conn(ctx)
	return conn, func() { _ = conn.Close() }, err // which only returns it to the pool
}

func (d *Database) checkSchema(ctx context.Context, conn gorm.ConnPool) error {
	altered, now := d.altered.Load(), time.Now()
	stamp, exact, err := dbschema.Stamp(ctx, conn, d.Rows.Dialect)
	if err != nil && ctx.Err() != nil {
		return err
	}
	if stamp != d.stamp || d.movedAt.IsZero() {
		d.movedAt = now
	}
	mayHaveFinished := (!exact || err != nil) && now.Sub(d.readAt) > min(max(now.Sub(d.movedAt)/10, checkEvery/2), rereadEvery)
	if stamp == d.stamp && !mayHaveFinished && d.Current() != nil {
		d.recordAgain()
		return nil
	}
	d.databases = d.usage.wanted(d.databases)
	next, err := dbschema.Read(ctx, conn, dbschema.Request{Dialect: d.Rows.Dialect, Databases: d.databases, Uniform: d.isUniform()})
	if err != nil {
		return err
	}
	d.stamp, d.readAt = stamp, now
	d.adopt(next)
	d.readAfter.Store(altered)
	return nil
}
