package faults

import (
	"database/sql"
	"database/sql/driver"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var statements atomic.Int64

// countingDriver counts statements. Its connections can run none without preparing it.
type countingDriver struct{ driver.Driver }

type countingConn struct{ driver.Conn }

func (d countingDriver) Open(dsn string) (driver.Conn, error) {
	conn, err := d.Driver.Open(dsn)
	return countingConn{conn}, err
}

func (c countingConn) Prepare(query string) (driver.Stmt, error) {
	statements.Add(1)
	return c.Conn.Prepare(query)
}

func init() {
	sql.Register("counting", countingDriver{cachetest.Must(sql.Open(sqlite.DriverName, "")).Driver()})
}

func TestIdleLoadOnRedis(t *testing.T) {
	t.Parallel()
	var commands atomic.Int64
	client := hookedClientsOf(testutil.Redis(t).Addr, func(cmds ...redis.Cmder) { commands.Add(int64(len(cmds))) })
	f := newFleet(t, client, true)
	f.awaitRecovery()
	time.Sleep(2 * phase) // the instances come to know of each other
	rate := ratePerSecond(&commands) / instances
	t.Logf("%.1f commands a second from each instance", rate)
	if rate == 0 || rate > 8 {
		t.Error("want at most 8")
	}
}

func ratePerSecond(count *atomic.Int64) float64 {
	before, began := count.Load(), time.Now()
	time.Sleep(15 * time.Second)
	return float64(count.Load()-before) / time.Since(began).Seconds()
}

func TestIdleLoadOnTheDatabase(t *testing.T) {
	t.Parallel()
	f := cachetest.NewFleet(t, testutil.SQLite, 8)
	cachetest.Check(t, cacheaside.InstallTriggers(f.Truth, &cachetest.Item{}))
	counted := sqlite.Dialector{DriverName: "counting", DSN: f.Connect().(*sqlite.Dialector).DSN}
	for _, size := range []int{1, 16} {
		for len(f.Instances) < size {
			db := testutil.Connect(t, counted, gorm.Config{})
			f.Instances = append(f.Instances, cachetest.NewInstance(t, db, f.Redis, cacheaside.Options{}))
		}
		time.Sleep(7 * time.Second) // until they stop checking the schema
		rate := ratePerSecond(&statements)
		t.Logf("%d instances: %.1f statements a second", size, rate)
		if rate == 0 || rate > 6 {
			t.Error("want a few")
		}
	}
}
