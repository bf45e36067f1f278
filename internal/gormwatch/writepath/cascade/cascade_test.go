package cascade

import (
	"slices"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

func refers(child, column string, onDelete, onUpdate dbschema.Action) *dbschema.ForeignKey {
	return &dbschema.ForeignKey{
		Child: child, Columns: []string{column}, References: []string{"id"},
		OnDelete: onDelete, OnUpdate: onUpdate,
	}
}

var keys = dbschema.ForeignKeys{
	"users": {
		refers("posts", "user_id", dbschema.Cascade, dbschema.Cascade),
		refers("edits", "user_id", dbschema.SetNull, dbschema.NoAction),
		refers("bills", "user_id", dbschema.NoAction, dbschema.NoAction),
	},
	"posts": {
		refers("likes", "post_id", dbschema.Cascade, dbschema.Cascade),
		refers("posts", "parent_id", dbschema.Cascade, dbschema.NoAction),
	},
	"edits": {refers("diffs", "edit_id", dbschema.Cascade, dbschema.Cascade)},
}

func of(sql string) *Cascade {
	return Of(Statement{Write: sqlscan.Writes(sql, nil, sqlscan.Postgres), Dialect: sqlscan.Postgres, Keys: keys})
}

func TestTablesWithinReach(t *testing.T) {
	for sql, want := range map[string]string{
		"DELETE FROM users WHERE id = 1":           "edits likes posts",
		"UPDATE users SET id = 2 WHERE id = 1":     "posts",
		"UPDATE users SET name = 'x' WHERE id = 1": "",
		"INSERT INTO users (id) VALUES (1)":        "",
		"DELETE FROM likes":                        "",
		"TRUNCATE users CASCADE":                   "bills diffs edits likes posts",
	} {
		var tables []string
		for _, w := range of(sql).Writes() {
			tables = append(tables, w.Tables...)
		}
		if got := strings.Join(slices.Compact(slices.Sorted(slices.Values(tables))), " "); got != want {
			t.Errorf("%s: got %q, want %q", sql, got, want)
		}
	}
}

func TestEarlierUpdatesMayHideRowsFromASecondConnection(t *testing.T) {
	for _, c := range []struct {
		earlier, later string
		hides          bool
	}{
		{"UPDATE posts SET user_id = 1 WHERE id = 5", "DELETE FROM users WHERE id = 1", true},
		{"UPDATE users SET name = 'x' WHERE id = 1", "DELETE FROM users WHERE name = 'x'", true},
		{"DELETE FROM users WHERE id = 1", "DELETE FROM edits WHERE user_id IS NULL", true},
		{"DELETE FROM users WHERE id = 1", "DELETE FROM users WHERE id = 2", false},
		{"UPDATE bills SET total = 0", "DELETE FROM users WHERE id = 1", false},
	} {
		var updates Updates
		updates.Add(of(c.earlier))
		if updates.Hide(of(c.later)) != c.hides {
			t.Errorf("%s, then %s: want %v", c.earlier, c.later, c.hides)
		}
	}
}
