// Package dbschema reads what the plugin must know of a database's own schema:
// the columns of the tables that queries read, and the foreign keys that carry a
// write into other tables. Models cannot tell either, since a worker has none and
// a migration may have been written by hand.
//
// What has been read is kept for a few seconds, or until DDL passes through GORM.
package dbschema

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"time"

	"gorm.io/gorm"
)

const (
	// TTL is how long a schema is taken to stay as it is.
	TTL = 10 * time.Second
	// maxRemembered bounds a Memo, since a program may have a schema for each tenant.
	maxRemembered = 1000
)

// Memo keeps facts about a schema for a while. The zero Memo is empty. It is safe for concurrent use.
type Memo[K comparable, V any] struct {
	mu    sync.Mutex // guards the fields below
	facts map[K]fact[V]
	age   int // how often Forget has been called
}

type fact[V any] struct {
	value V
	until time.Time
}

// Get returns the fact under a key, and calls read if there is none or it is due, with
// the old one or the zero V. Meanwhile other callers get the old one. If read fails,
// the old one stands, and the error is returned only if there is none.
func (m *Memo[K, V]) Get(key K, read func(old V) (V, error)) (V, error) {
	m.mu.Lock()
	old, known := m.facts[key]
	due, age := !time.Now().Before(old.until), m.age
	if known && due {
		m.facts[key] = fact[V]{old.value, time.Now().Add(time.Second)}
	}
	m.mu.Unlock()
	if !due {
		return old.value, nil
	}
	value, err := read(old.value)
	if err != nil && known {
		return old.value, nil
	} else if err == nil {
		m.put(key, value, age)
	}
	return value, err
}

func (m *Memo[K, V]) put(key K, value V, age int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.facts == nil || len(m.facts) >= maxRemembered {
		m.facts = map[K]fact[V]{}
	}
	if age == m.age {
		m.facts[key] = fact[V]{value, time.Now().Add(TTL)}
	}
}

// Forget drops every fact, and those that are being read.
func (m *Memo[K, V]) Forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.facts, m.age = nil, m.age+1
}

func nullIfEmpty(text string) sql.NullString { return sql.NullString{String: text, Valid: text != ""} }

// IsBusy reports whether SQLite has given up waiting for a lock.
func IsBusy(err error) bool { return err != nil && strings.Contains(err.Error(), "locked") }

// Query returns rows of texts, with "" for NULL.
func Query(ctx context.Context, conn gorm.ConnPool, text string, args ...any) (all [][]string, err error) {
	rows, err := conn.QueryContext(ctx, text, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	names, err := rows.Columns()
	if err != nil {
		return nil, err
	}
	cells, into := make([]sql.NullString, len(names)), make([]any, len(names))
	for i := range cells {
		into[i] = &cells[i]
	}
	for rows.Next() {
		if err := rows.Scan(into...); err != nil {
			return nil, err
		}
		row := make([]string, len(cells))
		for i, cell := range cells {
			row[i] = cell.String
		}
		all = append(all, row)
	}
	return all, rows.Err()
}
