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

// needsInherited has the same value in spend.lua.
const needsInherited = -1

// scriptLimit is a shape as spend.lua reads it.
type scriptLimit struct {
	Interval int64         `json:"interval"`
	Window   int64         `json:"window"`
	Name     string        `json:"name,omitempty"`   // in a record
	Period   time.Duration `json:"period,omitempty"` // in a record
}

// scriptPart is a part as spend.lua reads it. One without a record has only Fixed.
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

// describePart returns a scriptPart as JSON. Inherited is nil, or holds the times to full that have been looked up.
func (q *Quota) describePart(p *part, inherited map[string]int64) string {
	var told scriptPart
	if p.hasRecord {
		told = q.describeRecord(p)
		told.Inherited = inherited
	} else {
		told.Fixed = scriptLimit{Interval: p.fixed.shared.interval, Window: p.fixed.shared.window}
	}
	text, _ := json.Marshal(told) // strings and integers always encode
	return string(text)
}

func (q *Quota) describeRecord(p *part) scriptPart {
	inRecord := func(s shape) scriptLimit {
		return scriptLimit{Interval: s.interval, Window: s.window, Name: entryName(s), Period: s.Period}
	}
	told := scriptPart{Has: map[string]bool{}, Kind: q.spec.Kind, GivenTo: q.spec.GivenTo, Unrelated: map[string]bool{}}
	told.MayInherit = len(q.parts) == 1 // since the call is then repeated, and an earlier part would be paid twice
	if p.fixed != nil {
		told.Fixed = inRecord(p.fixed.shared)
	}
	for _, s := range p.shared {
		told.Limits = append(told.Limits, inRecord(s))
		told.Has[entryName(s)] = true
	}
	for _, limit := range q.spec.Unrelated {
		told.Unrelated[entryName(sharedShape(limit))] = true
	}
	return told
}

// group is calls that have the same quota and verb, and the parts of that quota to go through.
type group struct {
	parts []*part
	calls []*call
}

// groups returns those of a batch, each with all of its parts.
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

// runScript does groups in one atomic script, and leaves the results in their calls.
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

// appendGroup appends JSON. Package json would take longer than the rest of a decision, since it checks the parts' text again.
func appendGroup(text []byte, g group) []byte {
	text = append(text, `{"verb":`...)
	text = strconv.AppendInt(text, int64(g.calls[0].action.verb), 10)
	text = append(text, `,"parts":`...)
	text = appendList(text, g.parts, func(text []byte, p *part) []byte { return append(text, p.inRedis()...) })
	text = append(text, `,"tokens":`...)
	text = appendList(text, g.calls, func(text []byte, c *call) []byte { return strconv.AppendFloat(text, c.action.tokens, 'g', -1, 64) })
	text = append(text, `,"callers":`...)
	text = appendList(text, g.calls, func(text []byte, c *call) []byte { return strconv.AppendInt(text, int64(c.allowed), 10) })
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

// note takes the result for a part. Where several parts count one limit, the most spent of them decides.
func (c *call) note(p *part, allowed int, toFull ...int64) {
	c.allowed = allowed
	for i, ticks := range toFull {
		c.toFull[p.first+i] = max(c.toFull[p.first+i], ticks)
	}
}
