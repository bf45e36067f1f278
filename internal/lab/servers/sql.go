// Package servers starts the lab's larger servers on loopback.
package servers

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"

	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func run(t testing.TB, command ...string) {
	t.Helper()
	if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", command, err, out)
	}
}

// addToPath adds the directories where Debian keeps servers.
func addToPath(t testing.TB, pattern string) {
	for _, dir := range cachetest.Must(filepath.Glob(pattern)) {
		t.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH"))
	}
}

// databases returns a Database that creates one more on the server at each call.
func databases(t testing.TB, driver, adminDSN string, dialector func(name string) gorm.Dialector) cachetest.Database {
	admin := cachetest.Must(sql.Open(driver, adminDSN))
	t.Cleanup(func() { admin.Close() })
	testutil.Eventually(t, "the database answers", func() bool { return admin.PingContext(context.Background()) == nil })
	var count atomic.Int64
	return func(testing.TB) func() gorm.Dialector {
		name := fmt.Sprint("test", count.Add(1))
		cachetest.Must(admin.ExecContext(context.Background(), "CREATE DATABASE "+name))
		return func() gorm.Dialector { return dialector(name) }
	}
}

// Postgres starts PostgreSQL, without fsync.
func Postgres(t testing.TB) cachetest.Database {
	addToPath(t, "/usr/lib/postgresql/*/bin")
	initdb, server := testutil.Need(t, "initdb", "postgresql"), testutil.Need(t, "postgres", "postgresql")
	dir := cachetest.Must(os.MkdirTemp("", "postgres")) // t.TempDir's parent is closed to other users
	t.Cleanup(func() { os.RemoveAll(dir) })
	var unprivileged []string
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		run(t, "chown", "nobody", dir)
		unprivileged = []string{"setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"}
	}
	run(t, append(unprivileged, initdb, "-D", dir, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")...)
	port := testutil.FreePort(t)
	s := testutil.Start(t, port, append(unprivileged, server, "-D", dir, "-h", "127.0.0.1", "-p", port, "-k", "", "-F", "-N", "300", "-c", "deadlock_timeout=20ms")...)
	t.Cleanup(func() { s.Stop(syscall.SIGQUIT) }) // SIGKILL would orphan its children
	dsn := "host=127.0.0.1 user=test sslmode=disable port=" + port + " dbname="
	return databases(t, "pgx", dsn+"postgres", func(name string) gorm.Dialector { return postgres.Open(dsn + name) })
}

// MariaDB starts MariaDB, without fsync. The second Database drives it without
// RETURNING, as GORM drives MySQL.
func MariaDB(t testing.TB) (returning, withoutReturning cachetest.Database) {
	addToPath(t, "/usr/sbin")
	install, server := testutil.Need(t, "mariadb-install-db", "mariadb-server"), testutil.Need(t, "mariadbd", "mariadb-server")
	dir, port := t.TempDir(), testutil.FreePort(t)
	common := []string{"--no-defaults", "--datadir=" + dir, "--innodb-log-file-size=16M", "--innodb-flush-log-at-trx-commit=0", "--innodb-file-per-table=0", "--debug-no-sync"}
	if os.Geteuid() == 0 {
		common = append(common, "--user=root")
	}
	run(t, append(append([]string{install}, common...), "--skip-test-db")...)
	testutil.Start(t, port, append(append([]string{server}, common...),
		"--bind-address=127.0.0.1", "--port="+port, "--socket=s", "--skip-grant-tables", "--character-set-server=utf8mb4", "--max-connections=300",
		"--innodb-status-output-locks")...)
	dsn := "root@tcp(127.0.0.1:" + port + ")/"
	returning = databases(t, "mysql", dsn, func(name string) gorm.Dialector { return mysql.Open(dsn + name + "?parseTime=true") })
	return returning, func(t testing.TB) func() gorm.Dialector {
		connect := returning(t)
		return func() gorm.Dialector {
			dialector := connect().(*mysql.Dialector)
			dialector.DisableWithReturning = true
			return dialector
		}
	}
}
