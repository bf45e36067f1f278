package databases

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

type product = safetytest.Product

const firstName = "SELECT name FROM products WHERE id = 1"

func dsnOf(w *safetytest.World) string {
	return reflect.ValueOf(w.Connect()).Elem().FieldByName("DSN").String()
}

// connectTo opens a handle on the world's server, by another connection string.
func connectTo(w *safetytest.World, dsn string) *gorm.DB {
	open := map[string]func(string) gorm.Dialector{
		"sqlite": sqlite.Open, "postgres": postgres.Open, "mysql": mysql.Open,
	}
	return testutil.Connect(w.T, open[w.Truth.Name()](dsn), gorm.Config{})
}

var roles atomic.Int64

// newRole creates a database user, runs statements in which "%s" stands for its name, and returns its DSN.
func newRole(w *safetytest.World, statements ...string) (dsn string) {
	name := fmt.Sprint("role", roles.Add(1))
	w.Exec(w.Truth, "CREATE USER "+name)
	for _, statement := range statements {
		w.Exec(w.Truth, strings.ReplaceAll(statement, "%s", name))
	}
	return strings.NewReplacer("user=test", "user="+name, "root@", name+"@").Replace(dsnOf(w))
}

// expectSameAsUncached reads product 1 through a scope and a lookup, as the instance's own role would without a cache.
func expectSameAsUncached(in safetytest.Instance, dsn string) {
	in.T.Helper()
	truth := connectTo(in.World, dsn)
	for range 3 {
		in.Read(truth, firstName)
		var want product
		wantErr := truth.Take(&want, 1).Error
		got, err := in.Products().Get(in.T.Context(), 1)
		if got != want || (err == nil) != (wantErr == nil) {
			in.T.Errorf("ByID has %+v, %v; want %+v, %v", got, err, want, wantErr)
		}
	}
}

func warmOwner(w *safetytest.World) safetytest.Instance {
	owner := w.Open()
	owner.Warm(firstName)
	must(owner.Products().Get(w.T.Context(), 1))
	return owner
}

func testRolesOnPostgres(t *testing.T, database cachetest.Database) {
	w := safetytest.NewWorld(t, database)
	ungranted := newRole(w)
	hidden := newRole(w, "GRANT SELECT ON products TO %s", "ALTER TABLE products ENABLE ROW LEVEL SECURITY",
		"CREATE TABLE shown (id int)", "GRANT SELECT ON shown TO %s",
		"CREATE POLICY few ON products TO %s USING (id IN (SELECT id FROM shown))")
	owner := warmOwner(w)
	expectSameAsUncached(w.OpenOn(connectTo(w, ungranted)), ungranted)
	restricted := w.OpenOn(connectTo(w, hidden))
	expectSameAsUncached(restricted, hidden)
	w.Exec(owner.DB, "INSERT INTO shown VALUES (1)")
	expectSameAsUncached(restricted, hidden)
	if !owner.Read(w.Truth, firstName) {
		t.Error("the start of another role has cost the owner its entry")
	}

	w.Exec(owner.DB, "ALTER TABLE products DISABLE ROW LEVEL SECURITY")
	testutil.Eventually(t, "it caches", func() bool { return restricted.Read(w.Truth, firstName) })
	w.Exec(w.Truth, "REVOKE SELECT ON products FROM "+must(pgx.ParseConfig(hidden)).User)
	testutil.Eventually(t, "it is refused", func() bool {
		return safetytest.Answer(restricted.Scoped, firstName) == "error"
	})
}

func testRevokedColumns(t *testing.T, database cachetest.Database) {
	w := safetytest.NewWorld(t, database, "CREATE ROLE staff", "GRANT SELECT (name) ON products TO staff")
	dsn := newRole(w, "GRANT SELECT (id) ON products TO %s", "GRANT staff TO %s")
	in := w.OpenOn(connectTo(w, dsn))
	in.Warm(firstName)
	w.Exec(w.Truth, "REVOKE staff FROM "+must(pgx.ParseConfig(dsn)).User)
	testutil.Eventually(t, "it is refused", func() bool { return safetytest.Answer(in.Scoped, firstName) == "error" })
}

func testRolesOnMySQL(t *testing.T, database cachetest.Database) {
	const reviews = "SELECT id, product_id FROM reviews ORDER BY id"
	w := safetytest.NewWorld(t, database,
		"CREATE TABLE reviews (id int PRIMARY KEY, product_id bigint, "+
			"FOREIGN KEY (product_id) REFERENCES products (id) ON DELETE CASCADE)",
		"INSERT INTO products (id) VALUES (3)", "INSERT INTO reviews VALUES (2, 2), (3, 3)")
	owner := warmOwner(w)
	ungranted := newRole(w, "GRANT SELECT ON reviews TO %s")
	expectSameAsUncached(w.OpenOn(connectTo(w, ungranted)), ungranted)

	for id, grants := range map[int][]string{
		2: {"GRANT SELECT, DELETE ON products TO %s", "GRANT SELECT, DELETE ON reviews TO %s"},
		3: {"GRANT SELECT, DELETE ON products TO %s"},
	} {
		log, db := &testutil.Log{}, connectTo(w, newRole(w, grants...))
		cache := cachetest.Open(t, db, w.Redis, cacheaside.Options{Logger: log.Logger()})
		owner.Warm(reviews)
		check(t, db.Delete(&product{}, id).Error)
		owner.Read(w.Truth, reviews)
		if log.Count("TRIGGER ON") != 1 || !strings.Contains(fmt.Sprint(cache.Stats()), "TRIGGER ON") {
			t.Errorf("the missing grant is not named: %+v\n%s", cache.Stats(), log)
		}
	}
	if strings.Contains(fmt.Sprint(owner.Cache.Stats()), "TRIGGER ON") {
		t.Error("the owner is said to lack a grant")
	}

	w.Exec(w.Truth, "CREATE TRIGGER named BEFORE INSERT ON products FOR EACH ROW SET NEW.name = soundex(NEW.name)")
	app := w.OpenOn(connectTo(w, newRole(w, "GRANT SELECT, TRIGGER ON * TO %s")))
	missing := fmt.Sprint(app.Cache.Stats())
	if !strings.Contains(missing, "EXECUTE ON") || strings.Contains(missing, "TRIGGER ON") {
		t.Error(missing)
	}
}

func testTimeZones(t *testing.T, database cachetest.Database, inTokyo, expression string) {
	type event struct {
		ID int64
		At time.Time
	}
	w, query := safetytest.NewWorld(t, database), "SELECT "+expression+" AS value FROM events"
	check(t, errors.Join(
		w.Truth.AutoMigrate(&event{}),
		w.Truth.Create(&event{At: time.Date(2026, 1, 1, 20, 0, 0, 0, time.UTC)}).Error,
	))
	w.Open().Warm(query)
	tokyo, truth := w.OpenOn(connectTo(w, dsnOf(w)+inTokyo)), connectTo(w, dsnOf(w)+inTokyo)
	if safetytest.Answer(truth, query) == safetytest.Answer(w.Truth, query) {
		t.Fatal("the zone changes nothing")
	}
	tokyo.Read(truth, query)
	if !tokyo.Read(truth, query) {
		t.Errorf("it has no entries of its own: %+v", tokyo.Stats())
	}
}

type schemaKey struct{}

func testHooksThatSetTheSearchPath(t *testing.T, database cachetest.Database) {
	w := safetytest.NewWorld(t, database)
	for _, tenant := range []string{"a", "b"} {
		w.Exec(w.Truth, strings.ReplaceAll(`CREATE SCHEMA _; CREATE TABLE _.products (LIKE products INCLUDING ALL);
			INSERT INTO _.products VALUES (1, '_', 1), (7, 'only _', 1)`, "_", tenant))
	}
	tenantOf := func(ctx context.Context) string { tenant, _ := ctx.Value(schemaKey{}).(string); return tenant }
	enter := func(ctx context.Context, conn *pgx.Conn) (err error) {
		if tenant := tenantOf(ctx); tenant != "" {
			_, err = conn.Exec(ctx, "SET search_path = "+tenant)
		}
		return err
	}
	config := must(pgx.ParseConfig(dsnOf(w)))
	pool := stdlib.OpenDB(*config, stdlib.OptionAfterConnect(enter), stdlib.OptionResetSession(enter))
	in := w.OpenOn(testutil.Connect(t, postgres.New(postgres.Config{Conn: pool}), gorm.Config{}))
	partitioned := cacheaside.Policy{Partition: tenantOf, Bloom: cacheaside.Bloom{Keys: 100}}
	apart := must(cacheaside.ByID[product, int64](in.Cache, partitioned))
	cachetest.Ready(t, in.Cache)
	in.Warm(firstName)

	for _, tenant := range []string{"a", "b", "a", "b", "a", "b"} {
		ctx := context.WithValue(t.Context(), schemaKey{}, tenant)
		if got := safetytest.Answer(in.Scoped.WithContext(ctx), firstName); got != "[map[name:"+tenant+"]]" {
			t.Errorf("the scope gave %s %s", tenant, got)
		}
		for _, lookup := range []*cacheaside.Lookup[product, int64]{in.Products(), apart} {
			got, err := lookup.GetMany(ctx, []int64{1, 7})
			if err != nil || got[1].Name != tenant || got[7].Name != "only "+tenant {
				t.Errorf("a lookup gave %s %v, %v", tenant, got, err)
			}
		}
	}
	if apart.Stats().Hits == 0 || in.Stats().Uncached["connection set up from the context"] != 6 {
		t.Errorf("%+v", in.Cache.Stats())
	}
	w.Open().Read(w.Truth, firstName)
}

func TestWhatAStandbyReturnsIsNeverStored(t *testing.T) {
	t.Parallel()
	primary, database := servers.PostgresServer(t)
	w := safetytest.NewWorld(t, database)
	dsn := dsnOf(w) + " port=" + servers.Standby(t, primary)
	testutil.Eventually(t, "the standby answers", func() bool {
		conn, err := pgx.Connect(t.Context(), dsn)
		return err == nil && conn.Close(t.Context()) == nil
	})
	standby, writer := connectTo(w, dsn), w.Open()
	reader := w.OpenOn(connectTo(w, dsn))
	lookup := reader.Products()

	w.Exec(standby, "SELECT pg_wal_replay_pause()")
	w.Exec(writer.DB, "UPDATE products SET name = 'new' WHERE id = 1")
	for range 3 {
		reader.Read(standby, firstName)
		must(lookup.Get(t.Context(), 1))
	}
	w.Exec(standby, "SELECT pg_wal_replay_resume()")
	testutil.Eventually(t, "it has caught up", func() bool {
		return safetytest.Answer(standby, firstName) == "[map[name:new]]"
	})
	expectSameAsUncached(reader, dsn)
	if reader.Stats().Uncached["replica"] != 6 || lookup.Stats().Uncached["replica"] != 6 {
		t.Errorf("%+v", reader.Cache.Stats())
	}
}

// testCollationThatEquatesMore asks for a name by another spelling. The collation takes the two for equal, but the
// cache folds them to different keys.
func testCollationThatEquatesMore(t *testing.T, database cachetest.Database, name, spelling string, setUp ...string) {
	w := safetytest.NewWorld(t, database, setUp...)
	in, query := w.Open(), "SELECT stock FROM products WHERE name = '"+spelling+"'"
	filtered := cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 100}}
	byName := must(cacheaside.ByColumn[product, string](in.Cache, "name", filtered))
	cachetest.Ready(t, in.Cache)
	in.Warm(query)
	_, before := byName.Get(t.Context(), spelling)
	check(t, in.DB.Create(&product{Name: name}).Error)
	in.Read(w.Truth, query)
	if _, after := byName.Get(t.Context(), spelling); before == nil || after != nil {
		t.Errorf("%v, and then %v", before, after)
	}
}
