package redisconn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/keytext"
)

// Needs is what a component asks of Redis. It is tried at start-up, and after each outage.
type Needs struct {
	Component string
	// Commands lists those that it sends or calls in scripts, besides EVAL, EVALSHA and DEL.
	Commands string
	// ReadsManyKeys is true if its keys are spread over the slots.
	ReadsManyKeys bool
	// AsksIfOneServer is true if it gains from scripts that reach any key. Commands must then have SET.
	AsksIfOneServer bool
}

// warmConnections is enough for the pipelines and feeds of all components, which share a
// pool. Connecting takes four round trips or so, which a request must not have to wait for.
const warmConnections = 3*workers + 2

// sampleArgs holds, for each command, Lua arguments with which it succeeds on a missing key.
var sampleArgs = map[string]string{
	"EXPIRE": "KEYS[1], 1", "GET": "KEYS[1]", "MGET": "KEYS[1]", "PERSIST": "KEYS[1]", "PEXPIRE": "KEYS[1], 1",
	"SET": "KEYS[1], 1", "TIME": "",
	"HDEL": "KEYS[1], 1", "HEXISTS": "KEYS[1], 1", "HGET": "KEYS[1], 1", "HGETALL": "KEYS[1]", "HLEN": "KEYS[1]",
	"HMGET": "KEYS[1], 1", "HSCAN": "KEYS[1], 0", "HSET": "KEYS[1], 1, 1", "HSETNX": "KEYS[1], 1, 1",
	"XADD": "KEYS[1], '*', 1, 1", "XREAD": "'STREAMS', KEYS[1], 0",
	"ZADD": "KEYS[1], 1, 1", "ZCOUNT": "KEYS[1], 0, 1", "ZRANGEBYSCORE": "KEYS[1], 0, 1", "ZREM": "KEYS[1], 1",
}

// trial returns a script that calls each command, and returns the name and error of those that fail.
func (n Needs) trial() *Script {
	source := `local failed = {}
local function try(name, reply)
  if type(reply) == 'table' and reply.err then table.insert(failed, name .. ' ' .. reply.err) end
  redis.pcall('DEL', KEYS[1])
end
try('DEL', redis.pcall('DEL', KEYS[1]))
`
	for _, name := range slices.Compact(slices.Sorted(strings.FieldsSeq(n.Commands))) {
		source += fmt.Sprintf("try('%s', redis.pcall(%s))\n", name, strings.TrimSuffix("'"+name+"', "+sampleArgs[name], ", "))
	}
	return NewScript(source + "return failed")
}

// probeKey returns a key in the same slot as tag.
func (l *link) probeKey(tag string) string { return l.Prefix + ":probe:{" + tag + "}" }

func (l *link) keyOnEachServer(ctx context.Context) (keys []string, err error) {
	tags := []string{"0"}
	if l.cluster != nil {
		tags, err = l.cluster.tagOnEachMaster(ctx)
	}
	for _, tag := range tags {
		keys = append(keys, l.probeKey(tag))
	}
	return keys, err
}

// ping proves that Redis takes writes, which a demoted or paused master does not.
func (l *link) ping(ctx context.Context) error {
	keys, err := l.probeKeys(ctx)
	if err != nil {
		return err
	}
	l.probed.Store(&keys)
	var cmds []redis.Cmder
	for _, key := range keys {
		cmds = append(cmds, Cmd(1, "del", key))
	}
	return l.pipeline(ctx, cmds...)
}

// connect proves that Redis meets the needs, and then opens connections.
func (l *link) connect(ctx context.Context) error {
	if l.cluster != nil {
		l.cluster.client.ReloadState(ctx) // a replica may have taken over
	}
	if err := l.tryNeeds(ctx); err != nil {
		return withAdvice(err)
	}
	if l.needs.AsksIfOneServer && l.cluster == nil {
		l.isOneServer.Store(l.scriptsReachAnyKey(ctx))
	}
	var pings sync.WaitGroup
	for range warmConnections {
		pings.Go(func() { _ = l.ping(ctx) }) // the breaker's own ping tells of a failure
	}
	pings.Wait()
	return nil
}

var setEachScript = NewScript(`for _, key in ipairs(KEYS) do redis.call('SET', key, 1, 'EX', 10) end return 0`)

// scriptsReachAnyKey has a script write to many slots, and then looks for each key by its own name. A Cluster
// refuses the script. A proxy that shards may run it on the first key's server, and then lacks the others.
func (l *link) scriptsReachAnyKey(ctx context.Context) bool {
	keys := make([]string, 32)
	deletions := make([]*redis.Cmd, len(keys))
	for i := range keys {
		keys[i] = l.probeKey(keytext.Random())
		deletions[i] = Cmd(1, "del", keys[i])
	}
	cmds := []redis.Cmder{setEachScript.withSource(setEachScript.Cmd(keys))}
	for _, deletion := range deletions {
		cmds = append(cmds, deletion)
	}
	isMissing := func(deletion *redis.Cmd) bool { return deletion.Val() != int64(1) }
	return l.pipeline(ctx, cmds...) == nil && !slices.ContainsFunc(deletions, isMissing)
}

func (l *link) tryNeeds(ctx context.Context) error {
	keys, err := l.probeKeys(ctx)
	if err != nil {
		return err
	}
	script := l.needs.trial()
	var cmds []redis.Cmder
	var trials []*redis.Cmd
	for _, key := range keys {
		byHash := script.Cmd([]string{key})
		cmds, trials = append(cmds, script.withSource(byHash), byHash), append(trials, byHash)
	}
	err = l.pipeline(ctx, append(cmds, l.clusterTrials()...)...)
	for _, trial := range trials {
		failed, _ := trial.StringSlice()
		err = cmp.Or(failureOf(failed), err)
	}
	return err
}

// clusterTrials returns commands that fail if a plain client has been pointed at a Cluster.
func (l *link) clusterTrials() (cmds []redis.Cmder) {
	if l.cluster != nil {
		return nil
	}
	if l.needs.ReadsManyKeys {
		return []redis.Cmder{Cmd(1, "mget", l.probeKey("0"), l.probeKey("1"))}
	}
	for tag := range 8 { // some of them belong to another master, if there is one
		cmds = append(cmds, Cmd(1, "del", l.probeKey(strconv.Itoa(tag))))
	}
	return cmds
}

// failureOf turns the reply of a trial into an error, which names every command that is forbidden.
func failureOf(failed []string) error {
	var forbidden []string
	var words string
	for _, line := range failed {
		name, reply, _ := strings.Cut(line, " ")
		if says(reply, forbiddenWords) {
			forbidden, words = append(forbidden, name), reply
		} else if says(reply, sickWords) {
			return errors.New(reply)
		}
	}
	if forbidden == nil {
		return nil
	}
	return fmt.Errorf("it must be allowed to run %s: %s", strings.Join(forbidden, ", "), words)
}
