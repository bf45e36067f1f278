package bucket

import (
	_ "embed" // for spend.lua
	"encoding/json"
	"slices"
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/redisconn"
)

var needs = redisconn.Needs{Component: "ratelimit", Commands: "GET MGET SET TIME", AsksIfOneServer: true}

//go:embed spend.lua
var spendSource string

var spendScript = redisconn.NewScript(spendSource)

// needsInherited is what spend.lua answers in place of the number of allowed callers, when a record must first
// inherit usage; see inherit.go. The script has the same constant.
const needsInherited = -1

// scriptLimit is a shape as spend.lua reads it.
type scriptLimit struct {
	Interval int64         `json:"interval"`
	Window   int64         `json:"window"`
	Name     string        `json:"name,omitempty"`   // in a record
	Period   time.Duration `json:"period,omitempty"` // in a record
}

// scriptPart is a part as spend.lua reads it. A part without a record has only Fixed.
type scriptPart struct {
	Fixed      scriptLimit      `json:"fixed,omitzero"`
	Limits     []scriptLimit    `json:"limits,omitzero"`
	Has        map[string]bool  `json:"has,omitzero"`
	Kind       Kinds            `json:"kind,omitzero"`
	GivenTo    Kinds            `json:"givenTo,omitzero"`
	Unrelated  map[string]bool  `json:"unrelated,omitzero"`
	MayInherit bool             `json:"mayInherit,omitzero"`
	Inherited  map[string]int64 `json:"inherited,omitzero"`
}

// describePart returns a part's scriptPart as JSON. The map inherited is nil, or holds the times to full of the
// buckets that the record inherits from, by entryName.
func (q *Quota) describePart(p *part, inherited map[string]int64) string {
	var described scriptPart
	if p.hasRecord {
		described = q.describeRecord(p)
		described.Inherited = inherited
	} else {
		described.Fixed = scriptLimit{Interval: p.fixed.shared.interval, Window: p.fixed.shared.window}
	}
	text, _ := json.Marshal(described) // strings and integers always encode
	return string(text)
}

func (q *Quota) describeRecord(p *part) scriptPart {
	inRecord := func(s shape) scriptLimit {
		return scriptLimit{Interval: s.interval, Window: s.window, Name: entryName(s), Period: s.Period}
	}
	described := scriptPart{
		Has: map[string]bool{}, Kind: q.spec.Kind, GivenTo: q.spec.GivenTo, Unrelated: map[string]bool{},
	}
	// A call that is answered with needsInherited is repeated, which would charge any earlier part twice.
	described.MayInherit = len(q.parts) == 1
	if p.fixed != nil {
		described.Fixed = inRecord(p.fixed.shared)
	}
	for _, s := range p.shared {
		described.Limits = append(described.Limits, inRecord(s))
		described.Has[entryName(s)] = true
	}
	for _, limit := range q.spec.Unrelated {
		described.Unrelated[entryName(sharedShape(limit))] = true
	}
	return described
}

// group holds calls that have the same quota and verb, and the parts of that quota that a script is to run them on.
type group struct {
	parts []*part
	calls []*call
}

// groups sorts a batch's calls into groups. Each group has all the parts of its quota.
func (b *batch) groups() (groups []group) {
	for i := range b.calls {
		c := &b.calls[i]
		at := slices.IndexFunc(groups, func(g group) bool {
			return g.calls[0].quota == c.quota && g.calls[0].action.verb == c.action.verb
		})
		if at < 0 {
			at = len(groups)
			groups = append(groups, group{parts: c.quota.parts, calls: make([]*call, 0, min(len(b.calls)-i, 64))})
		}
		groups[at].calls = append(groups[at].calls, c)
	}
	return groups
}

// runScript runs groups in one atomic call of spend.lua, and leaves the results in their calls.
func (sb *sharedBuckets) runScript(groups []group) error {
	var anchor string
	keys := make([]string, 0, 2*len(groups[0].calls))
	for _, g := range groups {
		for _, p := range g.parts {
			for _, c := range g.calls {
				anchor = sb.keys.anchor(p.fixed, c.digest)
				if p.hasRecord {
					keys = append(keys, sb.keys.record(anchor))
				}
				keys = append(keys, anchor)
			}
		}
	}
	cmd := spendScript.Cmd(keys, appendList(make([]byte, 0, 512), groups, appendGroup))
	if err := sb.conn.Run(spendScript, anchor, cmd); err != nil {
		return err
	}
	reply, err := cmd.Int64Slice()
	if err != nil {
		return err
	}
	for _, g := range groups {
		for _, p := range g.parts {
			for _, c := range g.calls {
				c.note(p, int(reply[0]), reply[1:1+len(p.shared)]...)
				reply = reply[1+len(p.shared):]
			}
		}
	}
	return nil
}

// appendGroup appends a group to text as the JSON that spend.lua reads. Package json would take longer than the
// rest of a decision, since it validates the parts' cached JSON again.
func appendGroup(text []byte, g group) []byte {
	text = append(text, `{"verb":`...)
	text = strconv.AppendInt(text, int64(g.calls[0].action.verb), 10)
	text = append(text, `,"parts":`...)
	text = appendList(text, g.parts, func(text []byte, p *part) []byte { return append(text, p.inRedis()...) })
	text = append(text, `,"tokens":`...)
	text = appendList(text, g.calls, func(text []byte, c *call) []byte {
		return strconv.AppendFloat(text, c.action.tokens, 'g', -1, 64)
	})
	text = append(text, `,"callers":`...)
	text = appendList(text, g.calls, func(text []byte, c *call) []byte {
		return strconv.AppendInt(text, int64(c.allowed), 10)
	})
	return append(text, '}')
}

func appendList[T any](text []byte, items []T, appendItem func([]byte, T) []byte) []byte {
	text = append(text, '[')
	for i, item := range items {
		if i > 0 {
			text = append(text, ',')
		}
		text = appendItem(text, item)
	}
	return append(text, ']')
}

// note stores Redis's answer for one part in the call. Where several parts count one limit, the longest time to
// full is kept.
func (c *call) note(p *part, allowed int, toFull ...int64) {
	c.allowed = allowed
	for i, ticks := range toFull {
		c.toFull[p.first+i] = max(c.toFull[p.first+i], ticks)
	}
}
