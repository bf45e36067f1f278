package readset

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// String gives a source's domains, its deciding columns, and how its returned rows are known.
func (s *source) String() string {
	domains := strings.TrimPrefix(fmt.Sprint(s.domains), "map")
	text := fmt.Sprint(s.Alias, " ", domains, " ", slices.Sorted(maps.Keys(s.deciding)))
	switch {
	case s.attached:
		return text + " attached by " + s.key.name
	case s.paged:
		return text + " paged by " + s.key.name
	case s.key != nil:
		return text + " by " + s.key.name
	}
	return text
}

func TestPlan(t *testing.T) {
	s := schemaFor(t, sqlscan.Postgres)
	for _, c := range []struct{ sql, want string }{
		{"SELECT * FROM posts WHERE id = 7", "[posts [id:[7]] [id]]"},
		{"SELECT * FROM posts WHERE user_id IN (1, 2) ORDER BY score", "[posts [user_id:[1 2]] [score user_id] by id]"},
		{"SELECT * FROM posts WHERE user_id = 1 OR score = 2", "[posts [] [score user_id] by id]"},
		{"SELECT * FROM posts WHERE name = 1", "[posts [] [name] by id]"},
		{"SELECT id AS n, score + 1 AS rank FROM posts ORDER BY rank", "[posts [] [score] by n]"},
		{"SELECT name FROM posts WHERE user_id = '1'", "[posts [user_id:[1]] [user_id]]"},
		{"SELECT id, max(score) FROM posts WHERE user_id = 1", "[posts [user_id:[1]] [id score user_id]]"},
		{"SELECT * FROM posts ORDER BY id LIMIT 5 OFFSET 5", "[posts [] [id] paged by id]"},
		{"SELECT p.* FROM posts p JOIN users u ON u.id = p.user_id", "[p [] [user_id] by id u [] [id]]"},
		{
			"SELECT 1 FROM users u, posts WHERE user_id = u.id AND u.id=3",
			"[u [id:[3]] [id] posts [user_id:[3]] [user_id]]",
		},

		{
			"SELECT p.*, u.name FROM posts p LEFT JOIN users u ON u.id = p.user_id",
			"[p [] [user_id] by id u [] [id] attached by user_id]",
		},
		{
			"SELECT p.* FROM posts p LEFT JOIN users u ON u.id = p.user_id WHERE u.name IS NULL",
			"[p [] [user_id] by id u [] [id name]]",
		},
		{
			"SELECT p.* FROM posts p LEFT JOIN users u ON p.score = 1 AND u.name = 'x'",
			"[p [] [score] by id u [name:[x]] [name]]",
		},
		{
			"SELECT * FROM users u WHERE EXISTS (SELECT * FROM posts WHERE posts.user_id = u.id)",
			"[u [] [id] by id posts [] [user_id]]",
		},
		{
			"SELECT * FROM users u WHERE NOT EXISTS (SELECT * FROM posts WHERE u.name = 'x')",
			"[u [] [name] by id posts [] []]",
		},
	} {
		r := Understand(Statement{SQL: c.sql}, s)
		if got := fmt.Sprint(newPlan(r.Query.Blocks, r.Tables).sources); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.sql, got, c.want)
		}
	}
}
