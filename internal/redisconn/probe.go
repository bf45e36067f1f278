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

// Needs is what a component requires of Redis. A Conn tests Redis against it at start-up,
// and after each outage.
type Needs struct {
	// Component names the component in the log.
	Component string
	// Commands lists, separated by spaces, the commands that the component sends or calls
	// in scripts, besides EVAL, EVALSHA and DEL. Each must have an entry in sampleArgs.
	Commands string
	// ReadsManyKeys is true if the component's keys are spread over the slots; see clusterTrials.
	ReadsManyKeys bool
	// AsksIfOneServer is true if the component calls Shards.IsOneServer. Commands must then include SET.
	AsksIfOneServer bool
}

// warmConnections is how many connections connect opens ahead of need. That is enough for the
// pipelines and feeds of all components, which share a pool. Connecting takes about four round
// trips, which a request must not have to wait for.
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

// trial returns a script that calls each needed command on KEYS[1]. The script returns "<name>
// <error>" for each command that fails.
func (n Needs) trial() *Script {
	source := `local failed = {}
local function try(name, reply)
  if type(reply) == 'table' and reply.err then table.insert(failed, name .. ' ' .. reply.err) end
  redis.pcall('DEL', KEYS[1])
end
try('DEL', redis.pcall('DEL', KEYS[1]))
`
	for _, name := range slices.Compact(slices.Sorted(strings.FieldsSeq(n.Commands))) {
		call := strings.TrimSuffix("'"+name+"', "+sampleArgs[name], ", ")
		source += fmt.Sprintf("try('%s', redis.pcall(%s))\n", name, call)
	}
	return NewScript(source + "return failed")
}

// probeKey returns a key in the same slot as tag.
func (l *link) probeKey(tag string) string { return l.Prefix + ":probe:{" + tag + "}" }

// keyOnEachServer returns a probe key for each master of a Cluster, or one key for a single server.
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

// ping deletes a probe key on each server. Unlike PING, that proves that Redis takes writes, which
// a demoted or paused master does not.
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

// connect checks that Redis meets the component's needs, and then opens warmConnections connections
// with concurrent pings.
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
		pings.Go(func() { _ = l.ping(ctx) }) // the breaker pings next, and notices any failure
	}
	pings.Wait()
	return nil
}

var setEachScript = NewScript(`for _, key in ipairs(KEYS) do redis.call('SET', key, 1, 'EX', 10) end return 0`)

// scriptsReachAnyKey reports whether one script can write keys of any slots. It has a script set
// keys in many slots, and then deletes each key with a command of its own, which must find the key.
// A Cluster refuses the script. A proxy that shards may run the script on the first key's server,
// and then misses the keys that belong on its other servers.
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
	err := l.pipeline(ctx, cmds...)
	return err == nil && !slices.ContainsFunc(deletions, isMissing)
}

// tryNeeds runs the trial script on each server, first by its source and then by its hash, since
// both EVAL and EVALSHA must be allowed.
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
		cmds = append(cmds, script.withSource(byHash), byHash)
		trials = append(trials, byHash)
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

// failureOf turns the trial script's reply into an error: that of an unhealthy server, or one that
// names every forbidden command. It ignores other failures.
func failureOf(failed []string) error {
	var forbidden []string
	var words string
	for _, line := range failed {
		name, reply, _ := strings.Cut(line, " ")
		if containsAny(reply, forbiddenWords) {
			forbidden = append(forbidden, name)
			words = reply
		} else if containsAny(reply, unhealthyWords) {
			return errors.New(reply)
		}
	}
	if forbidden == nil {
		return nil
	}
	return fmt.Errorf("it must be allowed to run %s: %s", strings.Join(forbidden, ", "), words)
}
