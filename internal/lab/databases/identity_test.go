package databases

import (
	"syscall"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
)

// A restart stands in for the copy: the same files, served by another process on the same local address.
func TestPhysicalCopyOfPostgresOnALocalAddressIsAnotherDatabase(t *testing.T) {
	t.Parallel()
	server, database := servers.PostgresServer(t)
	connect := database(t)
	db := testutil.Connect(t, connect(), gorm.Config{})
	original := must(dbschema.Identity(t.Context(), db.ConnPool, sqlscan.Postgres))
	server.Stop(syscall.SIGINT)
	server.Restart()
	testutil.Eventually(t, "it answers", func() bool { return db.Exec("SELECT 1").Error == nil })
	restarted := testutil.Connect(t, connect(), gorm.Config{})
	if must(dbschema.Identity(t.Context(), restarted.ConnPool, sqlscan.Postgres)) == original {
		t.Error("it has the identity of the original")
	}
}
