// Package servers starts the lab's larger servers on loopback: SQL databases (sql.go), a Redis Cluster (cluster.go)
// and Redis under Sentinel (sentinel.go). Each ends with its test. A [Relay] in front of a server delays or drops its
// traffic.
package servers

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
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

// Debian keeps its servers in these directories.
func init() {
	dirs := append(cachetest.Must(filepath.Glob("/usr/lib/postgresql/*/bin")), "/usr/sbin")
	os.Setenv("PATH", strings.Join(append([]string{os.Getenv("PATH")}, dirs...), string(os.PathListSeparator)))
}

// databases returns a Database that creates one more on the server at each call.
func databases(t testing.TB, driver, adminDSN string, dialector func(name string) gorm.Dialector) cachetest.Database {
	admin := cachetest.Must(sql.Open(driver, adminDSN))
	t.Cleanup(func() { admin.Close() })
	testutil.Eventually(t, "the database answers", func() bool {
		return admin.PingContext(context.Background()) == nil
	})
	var count atomic.Int64
	return func(testing.TB) func() gorm.Dialector {
		name := fmt.Sprint("test", count.Add(1))
		cachetest.Must(admin.ExecContext(context.Background(), "CREATE DATABASE "+name))
		return func() gorm.Dialector { return dialector(name) }
	}
}

// Postgres starts PostgreSQL, without fsync.
func Postgres(t testing.TB) cachetest.Database {
	_, database := PostgresServer(t)
	return database
}

// PostgresServer is Postgres for a test that harms the server.
func PostgresServer(t testing.TB) (*testutil.Server, cachetest.Database) {
	initdb := testutil.Need(t, "initdb", "postgresql")
	s, dsn := startPostgres(t, initdb, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
	return s, databases(t, "pgx", dsn+"postgres", func(name string) gorm.Dialector { return postgres.Open(dsn + name) })
}

// Standby starts a hot standby of a server, and returns its port.
func Standby(t testing.TB, primary *testutil.Server) (port string) {
	host, primaryPort, _ := strings.Cut(primary.Addr, ":")
	backUp := testutil.Need(t, "pg_basebackup", "postgresql")
	s, _ := startPostgres(t, backUp,
		"-h", host, "-p", primaryPort, "-U", "test", "-R", "--checkpoint=fast", "--no-sync")
	_, port, _ = strings.Cut(s.Addr, ":")
	return port
}

// startPostgres runs the command fill to create a data directory, and starts a server on it. The caller appends a
// database's name to the connection string that it returns.
func startPostgres(t testing.TB, fill ...string) (_ *testutil.Server, dsn string) {
	server := testutil.Need(t, "postgres", "postgresql")
	dir := cachetest.Must(os.MkdirTemp("", "postgres")) // t.TempDir's parent is closed to other users
	t.Cleanup(func() { os.RemoveAll(dir) })
	var unprivileged []string
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		run(t, "chown", "nobody", dir)
		unprivileged = []string{"setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"}
	}
	run(t, slices.Concat(unprivileged, fill, []string{"-D", dir})...)
	port := testutil.FreePort(t)
	s := testutil.Start(t, port, append(unprivileged, server,
		"-D", dir, "-h", "127.0.0.1", "-p", port, "-k", "", "-F", "-N", "300", "-c", "deadlock_timeout=20ms",
		"-c", "autovacuum=off")...)
	t.Cleanup(func() { s.Stop(syscall.SIGQUIT) }) // SIGKILL would orphan its children
	return s, "host=127.0.0.1 user=test sslmode=disable port=" + port + " dbname="
}

// MariaDB starts MariaDB, without fsync.
func MariaDB(t testing.TB) cachetest.Database {
	install := testutil.Need(t, "mariadb-install-db", "mariadb-server")
	server := testutil.Need(t, "mariadbd", "mariadb-server")
	options := append(innoDBOptions(t), "--innodb-log-file-size=16M", "--debug-no-sync")
	installOptions := []string{"--skip-test-db", "--auth-root-authentication-method=normal"}
	run(t, slices.Concat([]string{install}, options, installOptions)...)
	return startInnoDB(t, slices.Concat([]string{server}, options))
}

// MySQL starts MySQL, without fsync. Debian has none, so it is the one that "make mysql" installs.
func MySQL(t testing.TB, options ...string) cachetest.Database {
	server := filepath.Join(testutil.ModuleDir(t), ".bin", "mysql", "bin", "mysqld")
	if _, err := os.Stat(server); err != nil {
		testutil.Missing(t, "MySQL is not installed: run `make mysql`")
	}
	command := slices.Concat(
		[]string{server},
		innoDBOptions(t),
		[]string{"--skip-log-bin", "--mysqlx=0", "--innodb-doublewrite=0", "--performance-schema=0"},
	)
	run(t, append(command, "--initialize-insecure")...)
	return startInnoDB(t, append(command, options...))
}

func innoDBOptions(t testing.TB) []string {
	options := []string{
		"--no-defaults",
		"--datadir=" + t.TempDir(),
		"--innodb-flush-log-at-trx-commit=0",
		"--innodb-file-per-table=0",
	}
	// Each server needs a tmpdir of its own, since one that starts deletes the temporary tables that it finds there.
	options = append(options, "--tmpdir="+t.TempDir())
	if os.Geteuid() == 0 {
		options = append(options, "--user=root")
	}
	return options
}

func startInnoDB(t testing.TB, command []string) cachetest.Database {
	port := testutil.FreePort(t)
	testutil.Start(t, port, append(command,
		"--bind-address=127.0.0.1", "--port="+port, "--socket=s", "--character-set-server=utf8mb4",
		"--max-connections=300", "--innodb-status-output-locks=1")...)
	dsn := "root@tcp(127.0.0.1:" + port + ")/"
	return databases(t, "mysql", dsn, func(name string) gorm.Dialector {
		return mysql.Open(dsn + name + "?parseTime=true")
	})
}
