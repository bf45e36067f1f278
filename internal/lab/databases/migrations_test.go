package databases

import (
	"strings"
	"testing"
	"testing/fstest"

	"github.com/pressly/goose/v3"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

var gooseMigrations = fstest.MapFS{
	"1_credits.sql":  {Data: []byte("-- +goose Up\nALTER TABLE products ADD credits bigint DEFAULT 500;\n")},
	"2_backfill.sql": {Data: []byte("-- +goose Up\nUPDATE products SET credits = 700;\n")},
}

func testGoose(t *testing.T, database cachetest.Database) {
	for _, order := range []string{"migrate, then open", "open, then migrate"} {
		w := safetytest.NewWorld(t, database)
		w.Open().WarmFirst()
		migrate := func(db *gorm.DB) {
			dialect := goose.Dialect(strings.Replace(db.Name(), "sqlite", "sqlite3", 1))
			must(must(goose.NewProvider(dialect, must(db.DB()), gooseMigrations)).Up(t.Context()))
		}
		if order == "migrate, then open" {
			migrate(w.Truth)
			w.Open().ExpectCredits(700)
		} else {
			v2 := w.Open()
			migrate(v2.DB)
			v2.ExpectCredits(700)
		}
	}
}

// testChangesOfSchemaByAnotherTool makes changes that no model shows, beside a running instance.
func testChangesOfSchemaByAnotherTool(t *testing.T, database cachetest.Database) {
	const query = "SELECT mood::text, n::text FROM faces"
	w := safetytest.NewWorld(t, database, "CREATE TYPE mood AS ENUM ('sad')",
		"CREATE TABLE faces (mood mood, n int)", "INSERT INTO faces VALUES ('sad', 1)",
		"CREATE SCHEMA b", "CREATE TABLE b.faces (mood text, n int)")
	in := w.Open()
	for _, change := range []string{
		"ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
		"ALTER TABLE faces ALTER n TYPE int USING n * 100",
		"ALTER SCHEMA public RENAME TO old; ALTER SCHEMA b RENAME TO public",
	} {
		in.Warm(query)
		w.Exec(w.Truth, change)
		testutil.Eventually(t, change+" shows", func() bool {
			return safetytest.Answer(in.Scoped, query) == safetytest.Answer(w.Truth, query)
		})
	}
}
