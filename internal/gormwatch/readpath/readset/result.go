package readset

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/colkey"
)

// maxKeys is the most rows of one source that an entry depends on one by one.
const maxKeys = 2000

// resultColumn collects the values in one column of a SELECT's result.
type resultColumn struct {
	name string
	// optional is true if NULL means that there is no row. Otherwise it is a row without a key, which SQLite allows.
	optional bool

	mu    sync.Mutex      // guards the fields below
	texts map[string]bool // nil unless the values so far are all known
	rows  int64           // how many have been read
	last  string          // the value in the latest row
}

// find returns the column's index among the result's names, and starts collecting its values. It returns -1, and
// the values stay unknown, unless exactly one column has its name.
func (c *resultColumn) find(names []string) int {
	named := func(name string) bool { return strings.EqualFold(name, c.name) }
	at := slices.IndexFunc(names, named)
	if at < 0 || slices.ContainsFunc(names[at+1:], named) {
		return -1
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.texts = map[string]bool{}
	return at
}

// add records one row's value. A value that cannot serve as a key, or one past maxKeys, makes all the values
// unknown.
func (c *resultColumn) add(text string, kind colkey.Kind) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rows++
	c.last = text
	switch {
	case c.texts == nil, kind == colkey.Null && c.optional:
	case kind == colkey.Null, kind == colkey.Other, len(c.texts) == maxKeys:
		c.texts = nil
	default:
		c.texts[text] = true
	}
}

// lastOf returns the value in the last row. It reports false unless that is a natural number, and the result is a
// full page of the given size.
func (c *resultColumn) lastOf(size int64) (last uint64, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	last, err := strconv.ParseUint(c.last, 10, 64)
	return last, err == nil && c.rows == size
}

// values returns the values that the loader has read, sorted, and reports whether they are all known. The column
// may be nil.
func (c *resultColumn) values() (texts []string, known bool) {
	if c == nil {
		return nil, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(maps.Keys(c.texts)), c.texts != nil
}
