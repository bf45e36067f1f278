// Package store holds the cache's entries, version keys and locks, in process, in
// Redis or in memcached.
//
// Its interface is a few atomic operations, each on one key. That is all that the
// three have in common, and all that Redis Cluster allows, so the protocol above
// is written once. It gives up transactions: any key may vanish at any time, and
// the protocol must turn that into a miss.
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
	// Swap sets the key, with a TTL, if it is missing or the Head of what it holds is Old.
	Swap Verb = "swap"
	// Append adds Value to the end of a plain value that has no expiry. If that
	// would make it longer than MaxAppended, it removes the key.
	Append Verb = "append"
	// AddIntent adds the write intent named Value, which lasts for TTL, in place of any plain value.
	AddIntent Verb = "add-intent"
	// RemoveIntent takes that intent away, and removes the key unless other intents remain.
	RemoveIntent Verb = "remove-intent"
)

// MaxAppended bounds what Append can make of a value.
const MaxAppended = 4096

// Op is one operation on one key.
type Op struct {
	Verb       Verb
	Key, Value string
	TTL        time.Duration // 0 is no expiry
	Old        string        // for Swap
	// Current is what the key holds after a Get, Add or Extend, and the Head of that after a Swap.
	Current string
}

const headLen = 16

// Head returns the start of a value. That tells entries apart, since they start with a checksum.
func Head(value string) string { return value[:min(len(value), headLen)] }

// A key with write intents holds this prefix, and then "name:deadline;" for each.
const intentPrefix = "pending:"

// HasIntent reports whether a value is a set of write intents.
func HasIntent(value string) bool { return strings.HasPrefix(value, intentPrefix) }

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
	case Swap:
		if c.value == "" || Head(c.value) == op.Old {
			c = fresh
		}
		op.Current = Head(c.value)
		return c
	case Extend:
		if c.value == op.Value && c.deadline != 0 {
			c.deadline = max(c.deadline, fresh.deadline)
		}
	case Remove:
		if op.Value == "" || op.Value == c.value {
			c = cell{}
		}
	case Append:
		c = appended(c, op.Value)
	case AddIntent:
		c = withIntent(c, op.Value, fresh.deadline, now)
	case RemoveIntent:
		c = withIntent(c, op.Value, 0, now)
	}
	op.Current = c.value
	return c
}

func appended(c cell, more string) cell {
	if c.value == "" || HasIntent(c.value) {
		return c
	}
	if c.value += more; len(c.value) > MaxAppended {
		return cell{}
	}
	return c
}

// withIntent gives one intent a new deadline, and drops those that have passed theirs.
func withIntent(c cell, name string, deadline, now int64) (next cell) {
	keep := func(name string, deadline int64) {
		if deadline > now {
			next.value += name + ":" + strconv.FormatInt(deadline, 10) + ";"
			next.deadline = max(next.deadline, deadline)
		}
	}
	if intents, ok := strings.CutPrefix(c.value, intentPrefix); ok {
		for intent := range strings.SplitSeq(intents, ";") {
			if other, until, _ := strings.Cut(intent, ":"); other != name {
				deadline, _ := strconv.ParseInt(until, 10, 64)
				keep(other, deadline)
			}
		}
	}
	if keep(name, deadline); next.value != "" {
		next.value = intentPrefix + next.value
	}
	return next
}
