package readset

import (
	"strings"
	"sync"
	"testing"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

// schemaFor returns a schema that was read from SQLite, but under which SQL is parsed in the given dialect.
func schemaFor(t *testing.T, dialect sqlscan.Dialect) *dbschema.Schema {
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	err := db.Exec(`CREATE TABLE posts (id integer PRIMARY KEY, user_id integer, score integer, name text);
		CREATE TABLE users (id integer PRIMARY KEY, name text);
		CREATE TABLE events (id integer PRIMARY KEY, name text, at datetime, "update" text, secret text);
		CREATE VIEW names AS SELECT name FROM users;
		CREATE VIEW due AS SELECT id FROM events WHERE at < CURRENT_TIMESTAMP`).Error
	if err != nil {
		t.Fatal(err)
	}
	s, err := dbschema.Read(t.Context(), db.ConnPool, dbschema.Request{Dialect: sqlscan.SQLite, Uniform: true})
	if err != nil {
		t.Fatal(err)
	}
	s.Dialect = dialect
	return s
}

func TestObstacles(t *testing.T) {
	for dialect, cases := range map[sqlscan.Dialect]map[Obstacle][]string{
		sqlscan.MySQL: {
			"": {
				"SELECT * FROM posts WHERE id IN (1, 2) AND (score = 1.5e3 OR NOT (name)) ORDER BY lower(name);",
				"(SELECT id FROM posts) UNION (SELECT id FROM users) ORDER BY id",
				"WITH c (n) AS (SELECT id FROM posts) " +
					"SELECT count(*), CAST(n AS decimal(9, 2)) FROM c RIGHT JOIN users ON n = id",
				"SELECT `update`, date(at) + INTERVAL 1 DAY FROM events " +
					"WHERE at > 'now' AND name = \"x\" /* FOR UPDATE */",
				"SELECT rank() OVER (PARTITION BY (id) ROWS 1 PRECEDING) FROM posts FORCE INDEX (i) " +
					"WHERE EXISTS (SELECT 1 FROM users)",
				"SELECT group_concat(DISTINCT name ORDER BY id SEPARATOR ',') n FROM posts " +
					"GROUP BY score HAVING n <> ''",
			},
			NotASelect: {"", "DELETE FROM posts RETURNING *", "SELECT 1 FROM posts; SELECT 2 FROM posts"},
			Locking:    {"SELECT * FROM posts FOR UPDATE SKIP LOCKED", "SELECT * FROM posts LOCK IN SHARE MODE"},
			ClockOrChance: {
				"SELECT * FROM events WHERE at < NOW()",
				"SELECT * FROM events WHERE at < current_date",
				"SELECT * FROM posts ORDER BY RAND()",
			},
			UnknownFunction: {
				"SELECT app.lower(name) FROM posts",
				"SELECT * FROM posts WHERE id = @user",
				"SELECT * FROM posts WHERE name = current_user",
			},
			NoOrdinaryTable: {
				"SELECT 1",
				"SELECT * FROM posts, information_schema.tables",
				"SELECT * FROM other.posts",
				"SELECT * FROM names",
			},
			NotUnderstood: {
				"SELECT NEXT VALUE FOR s FROM posts",
				"SELECT * FROM posts FOR SYSTEM_TIME ALL",
				"SELECT id FROM posts WHERE missing",
			},
		},
		sqlscan.Postgres: {
			"": {
				"SELECT * FROM events WHERE name = 'today' AND secret ILIKE '%now%' AND at > timestamp '2020-01-01'",
				"SELECT x.n, p FROM (SELECT count(*) FILTER (WHERE score > 0) AS n FROM posts) x, posts p",
				"SELECT DISTINCT ON (name) id::text, at AT TIME ZONE 'UTC' FROM events " +
					"ORDER BY name, at DESC NULLS LAST",
			},
			Locking: {"SELECT * FROM (SELECT * FROM posts FOR NO KEY UPDATE) u"},
			ClockOrChance: {
				"SELECT * FROM events WHERE at > 'now()'",
				"SELECT * FROM events WHERE at > 'today 10:00 UTC'",
				"SELECT * FROM events WHERE at = 'now'",
				"SELECT * FROM events WHERE at = ANY ('{tomorrow}')",
				"SELECT $$now$$::date FROM events",
				`SELECT E'\x6eow'::date FROM events`,
				"SELECT * FROM due",
			},
			UnknownFunction: {
				"SELECT nextval('s') FROM posts",
				"SELECT user FROM posts",
				"SELECT 'posts'::regclass FROM posts",
			},
			NotUnderstood: {
				"SELECT x.id, x.f FROM posts x",
				"SELECT x.f FROM (SELECT * FROM posts) x",
				"SELECT f FROM posts",
				"SELECT f + 1 FROM posts",
			},
		},
		sqlscan.SQLite: {
			"": {
				"SELECT * FROM events WHERE secret > 'now'",
				"SELECT rowid, date(at) FROM events WHERE id IN users",
			},
			ClockOrChance: {
				"SELECT date() FROM events",
				"SELECT unixepoch('subsec') FROM events",
				"SELECT strftime('%s') FROM events",
			},
			NoOrdinaryTable: {"SELECT * FROM sqlite_master"},
			NotUnderstood:   {`SELECT date("now") FROM events`},
		},
	} {
		s := schemaFor(t, dialect)
		for want, queries := range cases {
			for _, query := range queries {
				if r := Understand(Statement{SQL: query}, s); r.Finding().Obstacle != want {
					t.Errorf("%s: got %q, want %q: %v %v", query, r.Finding().Obstacle, want, r.Refusal, r.Indirect)
				}
			}
		}
	}
	if got := Understand(Statement{SQL: "SELECT * FROM posts"}, nil).Finding().Obstacle; got != SchemaUnknown {
		t.Errorf("without a schema: got %q", got)
	}
}

func TestModelMayNotBeAheadOfItsTable(t *testing.T) {
	type user struct {
		ID, Credits int
		Rank        int `gorm:"->"`
	}
	model, err := schema.Parse(&user{}, &sync.Map{}, schema.NamingStrategy{})
	if err != nil {
		t.Fatal(err)
	}
	s := schemaFor(t, sqlscan.SQLite)
	for query, want := range map[string]Obstacle{
		"SELECT * FROM users":               PendingMigration,
		"SELECT *, 1 AS credits FROM users": "",
		"SELECT id FROM users":              "",
		"SELECT * FROM posts":               "",
	} {
		if got := Understand(Statement{SQL: query, Model: model}, s).Finding().Obstacle; got != want {
			t.Errorf("%s: got %q", query, got)
		}
	}
}

func TestSecretIsFoundUnderAnotherName(t *testing.T) {
	s := schemaFor(t, sqlscan.Postgres)
	for query, want := range map[string]bool{
		"SELECT secret AS s FROM events":                                true,
		"SELECT upper(e.secret) FROM events e":                          true,
		"SELECT to_json(e) FROM events e":                               true,
		"SELECT x FROM (SELECT * FROM events) x":                        true,
		"SELECT (SELECT to_jsonb(e)) FROM events e":                     true,
		"SELECT x.j FROM events e, LATERAL (SELECT to_jsonb(e) AS j) x": true,
		"SELECT x.value FROM events e, jsonb_each_text(to_jsonb(e)) x":  true,
		"SELECT c FROM events AS e(a, b, c)":                            true,
		"SELECT id FROM events WHERE secret = 'abc'":                    false,
		"SELECT count(*) FROM events":                                   false,
	} {
		r := Understand(Statement{SQL: query}, s)
		if got := r.FirstListed(r.SourceColumns(nil, nil), Columns{"events.secret"}) != ""; got != want {
			t.Errorf("%s: got %v", query, got)
		}
	}
}

func TestNamesThatSaySecret(t *testing.T) {
	for want, names := range map[bool]string{
		true: "password_hash PasswordHash passwd secret client_secret token accesstoken api_key APIKey " +
			"api_keys.key pw_hash otp salt2 Author__token pinCode TOTPSeed CardCVV",
		false: "name key footprint passenger shipping basalt commit_hash monkey spinner SPINNER basAlt PassengerID",
	} {
		for name := range strings.FieldsSeq(names) {
			if LooksSecret(name) != want {
				t.Errorf("%s: want %v", name, want)
			}
		}
	}
}

func TestWhatTheSQLLeavesToTheDatabase(t *testing.T) {
	s := schemaFor(t, sqlscan.Postgres)
	for query, want := range map[string]Ordering{
		"SELECT * FROM events WHERE id = 1 LIMIT 1":            Fixed,
		"SELECT * FROM events ORDER BY id DESC LIMIT 5":        Fixed,
		"SELECT * FROM events ORDER BY id = 3, secret":         AnyOrder,
		"SELECT DISTINCT ON (name) * FROM events":              AnyRows,
		"SELECT row_number() OVER (ORDER BY name) FROM events": AnyRows,
		"SELECT * FROM events WHERE id IN (1, 2)":              AnyOrder,
		"SELECT * FROM events ORDER BY secret":                 AnyOrder,
		"SELECT * FROM events ORDER BY secret LIMIT 5":         AnyRows,
		"SELECT string_agg(secret, ',') FROM events":           AnyRows,
		"SELECT * FROM (SELECT id FROM events OFFSET 1) few":   AnyRows,
	} {
		if got := Understand(Statement{SQL: query}, s).Ordering(); got != want {
			t.Errorf("%s: got %v", query, got)
		}
	}
}
