package querytest

import (
	"context"
	"encoding/json"
	"fmt"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type batchLoader = func(tx *gorm.DB, ids []int64) (map[int64]string, error)

// grouped returns a loader that runs query with the ids as its argument. The query selects a key k and a value v,
// and the loader joins the values of each key.
func grouped(query string) batchLoader {
	return func(tx *gorm.DB, ids []int64) (map[int64]string, error) {
		var rows []struct {
			K int64
			V string
		}
		err := tx.Raw(query, ids).Scan(&rows).Error
		values := map[int64]string{}
		for _, row := range rows {
			values[row.K] += row.V + " "
		}
		return values, err
	}
}

var reviewCounts = grouped(
	"SELECT product_id AS k, count(*) AS v FROM reviews WHERE product_id IN ? AND rating > 0 GROUP BY product_id")

// parents loads, for each review, the rating of the review that it answers. The ids in its second SELECT may happen
// to equal the batch's keys.
func parents(tx *gorm.DB, ids []int64) (map[int64]string, error) {
	var reviews, answered []Review
	err := tx.Where("parent_id IS NOT NULL").Find(&reviews, ids).Error
	parentIDs := []int64{0}
	for _, review := range reviews {
		parentIDs = append(parentIDs, *review.ParentID)
	}
	if err == nil {
		err = tx.Find(&answered, parentIDs).Error
	}
	values := map[int64]string{}
	for _, review := range reviews {
		for _, parent := range answered {
			if parent.ID == *review.ParentID {
				values[review.ID] = fmt.Sprint(parent.Rating)
			}
		}
	}
	return values, err
}

// besideOthers returns a loader that first selects the bodies of the reviews others, and then the ratings by the
// expression key. Each value holds both.
func besideOthers(others []int64, key string) batchLoader {
	ratings := grouped("SELECT id AS k, rating AS v FROM reviews WHERE " + key + " IN ?")
	bodies := grouped("SELECT 0 AS k, body AS v FROM reviews WHERE id IN ? ORDER BY id")
	return func(tx *gorm.DB, ids []int64) (map[int64]string, error) {
		common, err := bodies(tx, others)
		if err != nil {
			return nil, err
		}
		values, err := ratings(tx, ids)
		for id := range values {
			values[id] += common[0]
		}
		return values, err
	}
}

func idsUpTo(last int64) (ids []int64) {
	for id := range last {
		ids = append(ids, id+1)
	}
	return ids
}

func asJSON[T any](value T, err error) string {
	return string(cachetest.Must(json.Marshal(cachetest.Must(value, err))))
}

// newBatches declares lookups that load many keys at once. For each lookup it returns a function that reads the same
// keys through the lookup and from the database.
func newBatches(s *Store) map[string]func(context.Context) (cached, want string) {
	ids, reads := idsUpTo(14), map[string]func(context.Context) (string, string){}
	for name, c := range map[string]struct {
		column string
		load   batchLoader
	}{
		"counts": {"reviews.product_id", reviewCounts},
		"joined": {
			"products.id",
			grouped("SELECT p.id AS k, r.body AS v FROM products p JOIN reviews r ON r.product_id = p.id " +
				"WHERE p.id IN ? ORDER BY r.id"),
		},
		"brands": {
			"products.id",
			grouped("SELECT p.id AS k, coalesce(b.name, '') AS v FROM products p " +
				"LEFT JOIN brands b ON b.id = p.brand_id WHERE p.id IN ?"),
		},
		"parents": {"reviews.id", parents},
	} {
		lookup := cachetest.Must(cacheaside.QueryMany(s.Cache, name, c.load, s.Policy, c.column))
		reads["the batch "+name] = func(ctx context.Context) (string, string) {
			return asJSON(lookup.GetMany(ctx, ids)), asJSON(c.load(s.Truth, ids))
		}
	}
	policy, tokens := s.Policy, []string{"v1", "v2", "v3", "v13", "v14", "none"}
	policy.SecretKeys = true
	votes := cachetest.Must(cacheaside.ByColumn[Vote, string](s.Cache, "token", policy))
	reads["votes by a secret token"] = func(ctx context.Context) (string, string) {
		var rows []Vote
		err := s.Truth.Find(&rows, "token IN ?", tokens).Error
		want := map[string]Vote{}
		for _, row := range rows {
			want[row.Token] = row
		}
		return asJSON(votes.GetMany(ctx, tokens)), asJSON(want, err)
	}
	return reads
}

// Batches checks that the keys of a QueryMany are loaded together, and invalidated one by one.
func Batches(t *testing.T, database cachetest.Database, d Deployment) {
	s := NewStore(t, database, d, 20)
	type batchLookup = cacheaside.Lookup[string, int64]
	missesAfter := func(lookup *batchLookup, load batchLoader, write string) (misses, loads int64) {
		before := lookup.Stats()
		cachetest.Check(t, Exec(s.Writer(), write))
		got := asJSON(lookup.GetMany(t.Context(), idsUpTo(20)))
		if want := asJSON(load(s.Truth, idsUpTo(20))); got != want {
			t.Errorf("after %s the cache has %s, and the database %s", write, got, want)
		}
		return lookup.Stats().Misses - before.Misses, lookup.Stats().Loads - before.Loads
	}
	counts := cachetest.Must(cacheaside.QueryMany(s.Cache, "counts", reviewCounts, s.Policy, "reviews.product_id"))
	if misses, loads := missesAfter(counts, reviewCounts, "SELECT 1"); misses != 20 || loads != 1 {
		t.Errorf("at first: %d misses, %d loads", misses, loads)
	}
	cachetest.Ready(t, s.Cache)
	missesAfter(counts, reviewCounts, "SELECT 1") // the first load may have come before every writer knew of it
	for _, c := range []struct {
		write  string
		misses int64
	}{
		{"INSERT INTO reviews (product_id) VALUES (3)", 1},
		{"UPDATE reviews SET body = 'x' WHERE id = 1", 0},
		{"DELETE FROM reviews WHERE product_id = 8", 1},
		{"INSERT INTO reviews (product_id) VALUES (4), (5)", 2},
	} {
		if misses, loads := missesAfter(counts, reviewCounts, c.write); misses != c.misses || loads != min(misses, 1) {
			t.Errorf("after %s: %d misses, %d loads", c.write, misses, loads)
		}
	}

	answers := cachetest.Must(cacheaside.QueryMany(s.Cache, "parents", parents, s.Policy, "reviews.id"))
	for _, write := range []string{
		"UPDATE reviews SET parent_id = 2 WHERE id = 1; UPDATE reviews SET parent_id = 1 WHERE id = 2",
		"SELECT 1",
		"UPDATE reviews SET rating = 9 WHERE id = 2",
	} {
		missesAfter(answers, parents, write)
	}
	for name, load := range map[string]batchLoader{
		"one-of-the-keys":   besideOthers([]int64{1}, "id"),
		"all-the-keys":      besideOthers(idsUpTo(20), "id"),
		"only-another-list": besideOthers([]int64{1}, "id + 0"),
		"under-a-limit": grouped(
			"SELECT id AS k, body AS v FROM reviews WHERE id IN ? AND body <> 'under-a-limit' ORDER BY id LIMIT 3"),
	} {
		lookup := cachetest.Must(cacheaside.QueryMany(s.Cache, name, load, s.Policy, "reviews.id"))
		for _, write := range []string{
			"UPDATE reviews SET body = '' WHERE id = 1",
			"SELECT 1",
			"UPDATE reviews SET body = '" + name + "' WHERE id = 1",
		} {
			missesAfter(lookup, load, write)
		}
	}
}
