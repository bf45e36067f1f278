package querytest

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// cascades lists writes that reach votes or reviews of product 7 through foreign keys.
// The statements of one write share a transaction.
var cascades = map[string]struct {
	setUp, write string
	wide         bool   // the rows of product 8 may be reloaded too
	only         string // the dialects that the case runs on; empty for all
}{
	"two levels down":            {write: "DELETE FROM products WHERE id = 7"},
	"by a condition":             {write: "DELETE FROM products WHERE price BETWEEN 61 AND 79"},
	"set null":                   {write: "DELETE FROM authors WHERE id = 4"},
	"on update":                  {write: "UPDATE products SET id = 70 WHERE id = 7"},
	"on update by an expression": {write: "UPDATE products SET id = id + 100 WHERE id = 7", wide: true},
	"on update set null":         {write: "UPDATE authors SET id = 40 WHERE id = 4"},
	"a table that refers to itself": {
		setUp: "UPDATE reviews SET parent_id = id - 1 WHERE id BETWEEN 2 AND 6",
		write: "DELETE FROM reviews WHERE id = 1",
	},
	"rows in a circle": {
		setUp: "UPDATE reviews SET parent_id = 3 - id WHERE id < 3",
		write: "DELETE FROM reviews WHERE id = 1",
		wide:  true,
	},
	"one delete after another": {write: "DELETE FROM authors WHERE id = 4; DELETE FROM products WHERE id = 7"},
	"rows that the transaction has moved": {
		write: "UPDATE reviews SET product_id = 9 WHERE id = 1; DELETE FROM products WHERE id = 9", wide: true,
	},
	"rows that a foreign key has made to match": {
		write: "DELETE FROM authors WHERE id = 4; DELETE FROM reviews WHERE author_id IS NULL", wide: true,
	},
	"by a subquery": {
		write: "DELETE FROM products WHERE id IN (SELECT product_id FROM product_tags WHERE tag_id = 1)",
		wide:  true,
	},
	"with a limit":     {write: "DELETE FROM products WHERE id = 7 LIMIT 1", wide: true, only: "mysql"},
	"by REPLACE":       {write: "REPLACE INTO products (id) VALUES (7)", wide: true, only: "sqlite mysql"},
	"TRUNCATE CASCADE": {write: "TRUNCATE brands CASCADE", wide: true, only: "postgres"},
	"by an upsert": {
		write: "INSERT INTO products (id) VALUES (7) ON CONFLICT (id) DO UPDATE SET id = 70",
		wide:  true,
		only:  "sqlite postgres",
	},
}

// Cascades checks every kind of lookup after writes that foreign keys carry on to other rows. No lookup reads the
// table that is written.
func Cascades(t *testing.T, database cachetest.Database, d Deployment) {
	t.Run("a new foreign key", func(t *testing.T) { testNewForeignKey(t, NewStore(t, database, d, 10)) })
	t.Run("one connection", func(t *testing.T) { testOneConnection(t, NewStore(t, database, d, 10)) })
	for name, c := range cascades {
		t.Run(name, func(t *testing.T) {
			s := NewStore(t, database, d, 10)
			if c.only != "" && !strings.Contains(c.only, s.Truth.Name()) {
				return
			}
			if c.setUp != "" {
				cachetest.Check(t, Exec(s.Truth, c.setUp))
			}
			read, loadsOfOthers := s.children(t)
			before, loads := read(), loadsOfOthers()
			if strings.Contains(c.write, ";") {
				cachetest.Check(t, s.Writer().Transaction(func(tx *gorm.DB) error { return Exec(tx, c.write) }))
			} else {
				cachetest.Check(t, Exec(s.Writer(), c.write))
			}
			if !c.wide && loadsOfOthers() != loads {
				t.Error("rows that the write did not reach were reloaded")
			}
			if read() == before {
				t.Error("the write changed nothing, so it tests nothing")
			}
		})
	}
}

func testNewForeignKey(t *testing.T, s *Store) {
	page := s.Page(t, Raw("SELECT count(*) FROM reviews"))
	page.StaysAfter("DELETE FROM tags WHERE id = 3") // the writer has now read the foreign keys that exist
	cachetest.Check(t, Exec(s.Writer(), "CREATE TABLE notes (tag_id bigint, "+
		"FOREIGN KEY (tag_id) REFERENCES tags (id) ON DELETE CASCADE); INSERT INTO notes VALUES (1)"))
	s.Page(t, Raw("SELECT count(*) FROM notes WHERE tag_id = 1")).ReloadsAfter("DELETE FROM tags WHERE id = 1")
}

// testOneConnection leaves no second connection to read a cascade's rows on.
func testOneConnection(t *testing.T, s *Store) {
	cachetest.Must(s.Writer().DB()).SetMaxOpenConns(1)
	read, _ := s.children(t)
	before := read()
	cachetest.Check(t, Exec(s.Writer(), "DELETE FROM products WHERE id = 7"))
	if read() == before {
		t.Error("the write changed nothing")
	}
}

// children declares lookups of reviews and votes. The function read checks them all against the database, and
// returns the rows as text. loadsOfOthers reads the rows of product 8, and returns the number of loads so far.
func (s *Store) children(t *testing.T) (read func() string, loadsOfOthers func() int64) {
	reviews := cachetest.Must(cacheaside.ByID[Review, int64](s.Cache, s.Policy))
	votes := cachetest.Must(cacheaside.ByColumn[Vote, string](s.Cache, "token", s.Policy))
	var pages []Page
	for _, product := range []int{7, 70, 107, 8} {
		count := Raw("SELECT count(*), count(author_id) FROM reviews WHERE product_id = ?", product)
		pages = append(pages, s.Page(t, count))
	}
	read = func() (all string) {
		for id := int64(1); id <= 15; id++ {
			var review Review
			var vote Vote
			token := fmt.Sprint("v", id)
			cachetest.Check(t, errors.Join(
				s.Truth.Find(&review, id).Error,
				s.Truth.Find(&vote, "token = ?", token).Error,
			))
			gotReview := cachetest.Must(reviews.GetMany(t.Context(), []int64{id}))[id]
			gotVote := cachetest.Must(votes.GetMany(t.Context(), []string{token}))[token]
			if !reflect.DeepEqual(gotReview, review) || gotVote != vote {
				t.Errorf("the cache has %+v and %+v, and the database %+v and %+v", gotReview, gotVote, review, vote)
			}
			all += fmt.Sprint(review.ProductID, review.AuthorID == nil, vote)
		}
		for _, page := range pages {
			page.Reloads()
		}
		return all
	}
	return read, func() int64 {
		cachetest.Must(reviews.GetMany(t.Context(), []int64{14}))
		cachetest.Must(votes.GetMany(t.Context(), []string{"v14"}))
		pages[3].Reloads()
		return reviews.Stats().Loads + votes.Stats().Loads + pages[3].Stats().Loads
	}
}
