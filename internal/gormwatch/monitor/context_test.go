package monitor_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"testing"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

type tenantKey struct{}

// tenantConnector opens connections that look for a tenant in the context, as a hook in pgx can.
type tenantConnector struct {
	sqlite driver.Driver
	path   string
}

func (c tenantConnector) Driver() driver.Driver { return c.sqlite }

func (c tenantConnector) Connect(context.Context) (driver.Conn, error) {
	conn, err := c.sqlite.Open(c.path)
	return tenantConn{conn}, err
}

type tenantConn struct{ driver.Conn }

func (tenantConn) ResetSession(ctx context.Context) error {
	_ = ctx.Value(tenantKey{})
	return nil
}

func TestContextValueThatTheDriverReadsMustPartitionTheCache(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		db := sql.OpenDB(tenantConnector{sqlite: w.outside.Driver(), path: t.TempDir() + "/db"})
		t.Cleanup(func() { db.Close() })
		in := w.startOn(db)

		type otherKey struct{}
		in.wantObstacle(context.WithValue(t.Context(), otherKey{}, "a"), "")

		withTenant := context.WithValue(t.Context(), tenantKey{}, "a")
		in.wantObstacle(withTenant, readset.ContextChooses)

		byTenant := func(key any) bool { return key == tenantKey{} }
		if got := in.Obstacle(withTenant, byTenant); got != "" {
			t.Errorf("a read that is partitioned by tenant: got %q", got)
		}
		if got := in.Obstacle(t.Context(), byTenant); got != readset.ContextChooses {
			t.Errorf("a read without a tenant, after one with: got %q", got)
		}
	})
}
