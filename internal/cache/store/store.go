// Package store holds the cache's entries, version tokens and leases, in
// process, in Redis or in memcached. Any key may vanish at any time.
package store

import (
	"strconv"
	"strings"
	"time"
)

// Store is safe for concurrent use. An empty string stands for a missing key.
type Store interface {
	// Read fills values with what the keys hold.
	Read(keys, values []string) error
	// Apply runs ops and sets their Current. Each is atomic, and those whose
	// keys share a {tag} run in order. After an error any of them may have run.
	Apply(ops []Op) error
}

// Verb is what an Op does.
type Verb string

// The verbs.
const (
	Get    Verb = "get"
	Set    Verb = "set"
	Add    Verb = "add"    // set if missing
	Extend Verb = "extend" // if the key holds Value, keep it for TTL at least
	Remove Verb = "remove" // if the key holds Value, or whatever it holds if Value is empty
	// Mark adds the mark named Value, which lasts for TTL, in place of any plain value.
	Mark Verb = "mark"
	// Unmark takes that mark away, and removes the key unless other marks remain.
	Unmark Verb = "unmark"
)

// Op is one operation on one key.
type Op struct {
	Verb       Verb
	Key, Value string
	TTL        time.Duration // 0 is no expiry
	// Current is what the key holds after a Get, Add or Extend.
	Current string
}

// A marked key holds this prefix and then "name:deadline;" for each mark.
const markedPrefix = "pending:"

// Marked reports whether a value is a set of marks.
func Marked(value string) bool { return strings.HasPrefix(value, markedPrefix) }

// cell is a key's value and its deadline in Unix milliseconds, 0 for none.
type cell struct {
	value    string
	deadline int64
}

// applyTo returns what the op makes of a cell. The Redis store says the same in Lua.
func (op *Op) applyTo(c cell, now int64) cell {
	fresh := cell{value: op.Value}
	if op.TTL > 0 {
		fresh.deadline = now + max(op.TTL.Milliseconds(), 1)
	}
	switch op.Verb {
	case Get:
	case Set:
		c = fresh
	case Add:
		if c.value == "" {
			c = fresh
		}
	case Extend:
		if c.value == op.Value && c.deadline != 0 {
			c.deadline = max(c.deadline, fresh.deadline)
		}
	case Remove:
		if op.Value == "" || op.Value == c.value {
			c = cell{}
		}
	case Mark:
		c = remark(c, op.Value, fresh.deadline, now)
	case Unmark:
		c = remark(c, op.Value, 0, now)
	}
	op.Current = c.value
	return c
}

// remark gives one mark a new deadline, and drops the marks that have passed theirs.
func remark(c cell, name string, deadline, now int64) (next cell) {
	keep := func(name string, deadline int64) {
		if deadline > now {
			next.value += name + ":" + strconv.FormatInt(deadline, 10) + ";"
			next.deadline = max(next.deadline, deadline)
		}
	}
	if marks, ok := strings.CutPrefix(c.value, markedPrefix); ok {
		for mark := range strings.SplitSeq(marks, ";") {
			if other, until, _ := strings.Cut(mark, ":"); other != name {
				deadline, _ := strconv.ParseInt(until, 10, 64)
				keep(other, deadline)
			}
		}
	}
	if keep(name, deadline); next.value != "" {
		next.value = markedPrefix + next.value
	}
	return next
}
