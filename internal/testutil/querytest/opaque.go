package querytest

import (
	"cmp"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var shoutTrigger = map[string]string{
	"sqlite": "CREATE TRIGGER shout AFTER UPDATE OF country ON brands " +
		"BEGIN UPDATE brands SET name = upper(NEW.country) WHERE id = NEW.id; END",
	"mysql": "CREATE TRIGGER shout BEFORE UPDATE ON brands FOR EACH ROW SET NEW.name = upper(NEW.country)",
	"postgres": `CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql ` +
		`AS 'BEGIN NEW.name = upper(NEW.country); RETURN NEW; END';
		CREATE TRIGGER shout BEFORE UPDATE ON brands FOR EACH ROW EXECUTE FUNCTION shout()`,
}

// Opaque checks queries whose SQL does not show everything that they depend on.
func Opaque(t *testing.T, database cachetest.Database, d Deployment) {
	saysWhy := func(t *testing.T, p Page, table, reason string) {
		t.Helper()
		if whole := p.Stats().WholeTables; !strings.Contains(whole[table], reason) {
			t.Errorf("whole tables: %v", whole)
		}
	}
	for name, test := range map[string]func(t *testing.T, s *Store){
		"SQL that is not understood": func(t *testing.T, s *Store) {
			page := s.Page(t, Raw("WITH one AS (SELECT name FROM brands WHERE id = 1) SELECT * FROM one"))
			page.ReloadsAfter("UPDATE brands SET name = 'x' WHERE id = 1", "UPDATE brands SET name = 'x' WHERE id = 2")
			page.StaysAfter("UPDATE tags SET name = 'x' WHERE id = 1")
			saysWhy(t, page, "brands", "WITH")
		},
		"a view": func(t *testing.T, s *Store) {
			cachetest.Check(t, Exec(s.Truth, "CREATE VIEW german AS SELECT name FROM brands WHERE country = 'de'"))
			load := Raw("SELECT * FROM german ORDER BY name")
			swallowing := s.Page(t, func(tx *gorm.DB) (string, error) { answer, _ := load(tx); return answer, nil })
			_, err := swallowing.Get(t.Context(), 0)
			if err == nil || !strings.Contains(err.Error(), `"german", and it is a view`) {
				t.Errorf("without DependsOn: %v", err)
			}
			s.Policy.DependsOn = []any{&Brand{}}
			page := s.Page(t, load)
			page.ReloadsAfter("UPDATE brands SET country = 'de' WHERE id = 2")
			saysWhy(t, page, "brands", "view")
		},
		"a trigger": func(t *testing.T, s *Store) {
			page := s.Page(t, Raw("SELECT name FROM brands WHERE id = 1"))
			page.Reloads()
			cachetest.Check(t, s.Writers[0].Exec(shoutTrigger[s.Truth.Name()]).Error)
			page.ReloadsAfter("UPDATE brands SET country = 'es' WHERE id = 1")
			saysWhy(t, page, "brands", "trigger")
		},
		"a generated column": func(t *testing.T, s *Store) {
			storage := map[string]string{"postgres": " STORED"}[s.Truth.Name()]
			const addWorth = "ALTER TABLE products ADD worth bigint GENERATED ALWAYS AS (price * stock)"
			cachetest.Check(t, Exec(s.Truth, addWorth+storage))
			page := s.Page(t, Raw("SELECT id FROM products WHERE worth = 50 ORDER BY id"))
			page.ReloadsAfter("UPDATE products SET stock = 1 WHERE id = 5")
		},
		"a declared table that it reads": func(t *testing.T, s *Store) {
			s.Policy.DependsOn = []any{&Product{}, &Brand{}, &Tag{}}
			c := precision["a product with preloads"]
			s.Page(t, c.load).StaysAfter(c.stays...)
		},
		"a declared table that it reads out of sight": func(t *testing.T, s *Store) {
			s.Policy.DependsOn = []any{"brands"}
			page := s.Page(t, func(*gorm.DB) (string, error) {
				return Raw("SELECT name FROM brands WHERE id = 1")(s.Truth)
			})
			page.ReloadsAfter("UPDATE brands SET name = 'x' WHERE id = 1")
			saysWhy(t, page, "brands", "declared")
		},
		"no table": func(t *testing.T, s *Store) {
			page := s.Page(t, func(*gorm.DB) (string, error) { return "", nil })
			page.Reloads()
			if !page.Reloads() {
				t.Error("it was cached")
			}
			saysWhy(t, page, "*", "not cached")
		},
		"a function that may read any table": func(t *testing.T, s *Store) {
			function := map[string]string{"sqlite": "sqlite_version"}[s.Truth.Name()]
			function = cmp.Or(function, "version")
			_, err := s.Page(t, Raw("SELECT "+function+"()")).Get(t.Context(), 0)
			if err == nil || !strings.Contains(err.Error(), function) {
				t.Errorf("got %v", err)
			}
		},
	} {
		t.Run(name, func(t *testing.T) { test(t, NewStore(t, database, d, 10)) })
	}
}
