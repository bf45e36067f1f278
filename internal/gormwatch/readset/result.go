package readset

import (
	"maps"
	"slices"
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

	mu    sync.Mutex      // guards texts
	texts map[string]bool // nil unless the values so far are all known
}

// find returns the column's place among those of the result, or -1 unless just one has its name.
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

// add takes one row's value.
func (c *resultColumn) add(text string, kind colkey.Kind) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.texts == nil, kind == colkey.Null && c.optional:
	case kind == colkey.Null, kind == colkey.Other, len(c.texts) == maxKeys:
		c.texts = nil
	default:
		c.texts[text] = true
	}
}

// values returns those that the loader has read, if they are known. C may be nil.
func (c *resultColumn) values() (texts []string, known bool) {
	if c == nil {
		return nil, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(maps.Keys(c.texts)), c.texts != nil
}
