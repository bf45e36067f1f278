package databases

import (
	"context"
	"database/sql"
	"flag"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mattn/go-sqlite3"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var (
	grammarStatements = flag.Int("grammar-statements", 200,
		"how many queries, and how many writes, to generate for each database")
	grammarSeed = flag.Uint64("grammar-seed", 1, "for those statements")
)

// An oracle runs a statement, and returns the tables that the database itself says the statement has read and
// written. It rolls the statement back.
type oracle func(ctx context.Context, statement string) (read, written []string, err error)

// testGrammar checks that the tables which are found in a statement include those that the database uses.
func testGrammar(t *testing.T, database cachetest.Database) {
	db := testutil.Connect(t, database(t)(), gorm.Config{})
	dialect, tables := sqlscan.Dialect(db.Name()), append([]string{"t1", "t2", "t3", "t4"}, keywords...)
	columns := "n int PRIMARY KEY"
	for _, name := range grammar["keyword"][1:] {
		columns += ", " + dialect.Quote(name) + " int"
	}
	for _, table := range tables {
		check(t, db.Exec("CREATE TABLE "+dialect.Quote(table)+" ("+columns+")").Error)
		check(t, db.Exec("INSERT INTO "+dialect.Quote(table)+" (n) VALUES (1)").Error)
	}
	conn := must(must(db.DB()).Conn(t.Context()))
	defer conn.Close()
	current := must(dbschema.ReadSession(t.Context(), conn, dialect)).Database
	request := dbschema.Request{Dialect: dialect, Databases: []string{current}, Uniform: true}
	schema := must(dbschema.Read(t.Context(), conn, request))
	oracles := map[sqlscan.Dialect]func(*sql.Conn, []string) oracle{
		sqlscan.SQLite:   byAuthorizer,
		sqlscan.Postgres: byLocks,
		sqlscan.MySQL:    byOpenTables,
	}
	ask := oracles[dialect](conn, tables)
	missing := func(used, found []string) bool {
		return slices.ContainsFunc(used, func(table string) bool {
			return slices.Contains(tables, table) && !slices.Contains(found, table)
		})
	}

	random := rand.New(rand.NewPCG(*grammarSeed, 0))
	var valid, accepted, writes int
	for range *grammarStatements {
		query := generate(random, dialect[0], "query", 3+random.IntN(5))
		if read, _, err := ask(t.Context(), query); err == nil && len(read) > 0 {
			valid++
			if r := readset.Understand(readset.Statement{SQL: query}, schema); r.Finding().Obstacle == "" {
				accepted++
				if missing(read, r.TableNames()) {
					t.Errorf("%q reads %v, and not only %v", query, read, r.TableNames())
				}
			} else if testing.Verbose() {
				t.Logf("not cached: %q: %v %v", query, r.Refusal, r.Indirect)
			}
		}
		write := generate(random, dialect[0], "write", 2+random.IntN(3))
		if _, written, err := ask(t.Context(), write); err == nil && len(written) > 0 {
			writes++
			if w := sqlscan.Writes(write, nil, dialect); !w.Anything && missing(written, w.Tables) {
				t.Errorf("%q writes %v, and not only %v", write, written, w.Tables)
			}
		}
	}
	t.Logf("%d valid queries, of which %d are cached; %d valid writes", valid, accepted, writes)
	if min(valid, writes) < *grammarStatements/10 || accepted < valid*8/10 {
		t.Error("that is too few to show much")
	}
}

func inRolledBack(ctx context.Context, conn *sql.Conn, work func(*sql.Tx) error) error {
	tx := must(conn.BeginTx(ctx, nil))
	defer tx.Rollback() //nolint:errcheck // the next statement would fail too
	return work(tx)
}

func valuesAt(ctx context.Context, conn gorm.ConnPool, at int, query string) (values []string) {
	for _, row := range must(dbschema.Query(ctx, conn, query)) {
		values = append(values, row[at])
	}
	return values
}

func byAuthorizer(conn *sql.Conn, _ []string) oracle {
	var reads, writes []string
	must(0, conn.Raw(func(raw any) error {
		raw.(*sqlite3.SQLiteConn).RegisterAuthorizer(func(action int, table, _, _ string) int {
			switch action {
			case sqlite3.SQLITE_READ:
				reads = append(reads, table)
			case sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE:
				writes = append(writes, table)
			}
			return sqlite3.SQLITE_OK
		})
		return nil
	}))
	return func(ctx context.Context, statement string) (read, written []string, err error) {
		reads, writes = nil, nil
		err = inRolledBack(ctx, conn, func(tx *sql.Tx) error {
			ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond) // a WITH that names itself may never end
			defer cancel()
			_, err := tx.ExecContext(ctx, statement)
			return err
		})
		return reads, writes, err
	}
}

func byLocks(conn *sql.Conn, _ []string) oracle {
	const locked = "SELECT relname FROM pg_locks JOIN pg_class c ON c.oid = relation WHERE pid = pg_backend_pid() " +
		"AND relnamespace = 'public'::regnamespace AND mode = "
	return func(ctx context.Context, statement string) (read, written []string, err error) {
		err = inRolledBack(ctx, conn, func(tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, statement)
			if err == nil {
				read = valuesAt(ctx, tx, 0, locked+"'AccessShareLock'")
				written = valuesAt(ctx, tx, 0, locked+"'RowExclusiveLock'")
			}
			return err
		})
		return read, written, err
	}
}

// byOpenTables is MySQL's oracle. It reports the tables that a statement has opened, and those whose rows have changed.
func byOpenTables(conn *sql.Conn, tables []string) oracle {
	var quoted, changed []string
	for _, table := range tables {
		name := sqlscan.MySQL.Quote(table)
		quoted = append(quoted, name)
		changed = append(changed, "SELECT '"+table+"' FROM "+name+" HAVING count(*) <> 1 OR min(n) <> 1")
	}
	return func(ctx context.Context, statement string) (read, written []string, err error) {
		must(conn.ExecContext(ctx, "FLUSH TABLES "+strings.Join(quoted, ", ")))
		err = inRolledBack(ctx, conn, func(tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, statement)
			if err == nil {
				read = valuesAt(ctx, tx, 1, "SHOW OPEN TABLES WHERE `Database` = DATABASE()")
				written = valuesAt(ctx, tx, 0, strings.Join(changed, " UNION ALL "))
			}
			return err
		})
		return read, written, err
	}
}
