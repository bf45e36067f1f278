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

// These have the same values in spend.lua.
const (
	thoseAllowed   = -1
	needsInherited = -1
)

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
	told := scriptPart{Has: map[string]bool{}, Unrelated: map[string]bool{}, MayInherit: len(q.parts) == 1}
	if p.fixed != nil {
		told.Fixed = inRecord(p.fixed.shared)
	}
	for _, s := range p.shared {
		told.Limits = append(told.Limits, inRecord(s))
		told.Has[entryName(s)] = true
	}
	for _, limit := range p.unrelated {
		told.Unrelated[entryName(sharedShape(limit))] = !p.has(limit)
	}
	return told
}

// step is one call's action on one of its parts.
type step struct {
	*call
	part *part
	// follows is true if the step before is for the same call.
	follows bool
}

// scripts returns a batch's steps, in a list for each script that they take. That is one in the common
// lane. In any other, each part has its own slot, and so its own script.
func (b *batch) scripts() [][]step {
	inOne := b.lane == commonLane
	scripts := [][]step{make([]step, 0, b.steps)}
	for i := range b.calls {
		for j, p := range b.calls[i].quota.parts {
			script := j
			if inOne {
				script = 0
			} else if script == len(scripts) {
				scripts = append(scripts, nil)
			}
			scripts[script] = append(scripts[script], step{call: &b.calls[i], part: p, follows: inOne && j > 0})
		}
	}
	return scripts
}

// runScript does steps in one atomic script, and leaves the results in their calls.
func (sb *sharedBuckets) runScript(steps []step) error {
	var parts []*part
	var anchor string
	keys := make([]string, 0, 2*len(steps))
	numbers := append(make([]byte, 0, 12*len(steps)), '[')
	for _, s := range steps {
		anchor = sb.keys.anchor(s.part.fixed, s.digest)
		if s.part.hasRecord {
			keys = append(keys, sb.keys.record(anchor))
		}
		keys = append(keys, anchor)
		if !slices.Contains(parts, s.part) {
			parts = append(parts, s.part)
		}
		numbers = s.appendNumbers(numbers, slices.Index(parts, s.part))
	}
	numbers[len(numbers)-1] = ']'
	args := []any{numbers}
	for _, p := range parts {
		args = append(args, p.inRedis())
	}

	cmd := spendScript.Cmd(keys, args...)
	if err := sb.conn.Run(spendScript, anchor, cmd); err != nil {
		return err
	}
	reply, err := cmd.Int64Slice()
	if err != nil {
		return err
	}
	for _, s := range steps {
		length := 1 + len(s.part.shared)
		s.note(int(reply[0]), reply[1:length]...)
		reply = reply[length:]
	}
	return nil
}

// appendNumbers appends the step's four, each with a comma after it.
func (s step) appendNumbers(text []byte, partIndex int) []byte {
	callers := s.allowed
	if s.follows {
		callers = thoseAllowed
	}
	text = append(strconv.AppendInt(text, int64(partIndex+1), 10), ',')
	text = append(strconv.AppendInt(text, int64(s.action.verb), 10), ',')
	text = append(strconv.AppendFloat(text, s.action.tokens, 'g', -1, 64), ',')
	return append(strconv.AppendInt(text, int64(callers), 10), ',')
}

// note takes a step's result. Where several parts count one limit, the most spent of them decides.
func (s step) note(allowed int, toFull ...int64) {
	s.allowed = allowed
	for i, ticks := range toFull {
		s.toFull[s.part.first+i] = max(s.toFull[s.part.first+i], ticks)
	}
}
