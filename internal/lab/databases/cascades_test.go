package databases

import (
	"context"
	"errors"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
)

// The tests here are of the second connection, on which a cascade's rows are read.

func storeWithVotes(t *testing.T, database cachetest.Database) (*querytest.Store, querytest.Page) {
	s := querytest.NewStore(t, database, querytest.Deployment{}, 20)
	page := s.Page(t, querytest.Raw("SELECT count(*) FROM votes WHERE review_id = 1"))
	page.Reloads()
	return s, page
}

// testCascadeBesideAMigration has an ALTER TABLE wait for the writer, which makes any
// other connection wait too. A wait for each delete would take the writer past its deadline.
func testCascadeBesideAMigration(t *testing.T, database cachetest.Database) {
	s, page := storeWithVotes(t, database)
	waiting := map[string]string{
		"postgres": "SELECT count(*) FROM pg_locks WHERE NOT granted",
		"mysql":    "SELECT count(*) FROM information_schema.processlist WHERE state LIKE '%metadata lock%'",
	}[s.Truth.Name()]
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	migrated := make(chan error, 1)
	check(t, s.Writer().WithContext(ctx).Transaction(func(tx *gorm.DB) (err error) {
		check(t, tx.Exec("DELETE FROM products WHERE id = 1").Error)
		go func() { migrated <- s.Truth.Exec("ALTER TABLE products ADD weight int").Error }()
		for n := 0; n == 0; {
			check(t, s.Truth.WithContext(ctx).Raw(waiting).Scan(&n).Error)
		}
		for id := 2; id <= 20; id++ {
			err = errors.Join(err, tx.Exec("DELETE FROM products WHERE id = ?", id).Error)
		}
		return err
	}))
	check(t, <-migrated)
	page.Reloads()
}

func testCascadeUnderTheWritersOwnLock(t *testing.T, database cachetest.Database) {
	s, page := storeWithVotes(t, database)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	for id := 1; id <= 100; id++ { // even a share of the deadline for each would use it up
		check(t, s.Writer().WithContext(ctx).Transaction(func(tx *gorm.DB) error {
			return errors.Join(
				tx.Exec("LOCK TABLE reviews").Error,
				tx.Exec("DELETE FROM products WHERE id = ?", id%20).Error,
			)
		}))
	}
	page.Reloads()
}

func testCascadeInAnotherTimeZone(t *testing.T, database cachetest.Database) {
	s, page := storeWithVotes(t, database)
	check(t, s.Truth.Exec("UPDATE products SET deleted_at = '2030-01-01 00:00+13' WHERE id = 7").Error)
	check(t, s.Writer().Transaction(func(tx *gorm.DB) error {
		return querytest.Exec(tx, "SET LOCAL TIME ZONE 13; DELETE FROM products WHERE deleted_at = '2030-01-01'")
	}))
	if !page.Reloads() {
		t.Error("it was not reloaded")
	}
}
