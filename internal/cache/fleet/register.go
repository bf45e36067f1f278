package fleet

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
)

const (
	// needLife is how long a need stays in the catalog once nobody declares it.
	// It outlasts a deploy, so that a restart finds its entries still valid.
	needLife = 10 * time.Minute
	// renewEvery is how often a member renews its needs.
	renewEvery = time.Minute
	// needsPerCall keeps each call short, so that requests do not wait behind it.
	needsPerCall = 100
)

// declareScript adds or renews needs. Each new one gets a later stamp than all before.
var declareScript = redisconn.NewScript(nowLua + `
local roll, catalog, deadlines, life = KEYS[1], KEYS[2], KEYS[3], tonumber(ARGV[1])
redis.call('HDEL', roll, '') -- a write comes first, so that the script may go on when memory is full
local latest = tonumber(redis.call('HGET', roll, 's:latest')) or 0
local later = redis.call('ZRANGEBYSCORE', catalog, '(' .. whole(latest), '+inf', 'WITHSCORES') -- the roll may have been evicted
latest = tonumber(later[#later]) or latest
for i = 2, #ARGV do
  local stamp = math.max(now, latest + 1)
  if redis.call('ZADD', catalog, 'NX', whole(stamp), ARGV[i]) == 1 then latest = stamp end
  redis.pcall('ZADD', deadlines, whole(now + life), ARGV[i])
end
redis.call('HSET', roll, 's:latest', whole(latest))
return 0
`)

// retireScript removes the needs that are past their deadline, but only if they are the ones that the caller has found.
var retireScript = redisconn.NewScript(`
local roll, catalog, deadlines, edition, now = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2]
for i, need in ipairs(redis.call('ZRANGEBYSCORE', deadlines, 0, now, 'LIMIT', 0, #ARGV - 2)) do
  if need ~= ARGV[i + 2] then break end
  redis.call('ZREM', catalog, need)
  redis.call('ZREM', deadlines, need)
  redis.call('HSET', roll, 's:edition', edition)
end
return 0
`)

// register is the catalog in Redis, and this instance's copy of it.
//
// It is a sorted set of needs by their stamps, so a member reads only those that have come
// since it last looked. A heartbeat carries only the latest stamp, and an edition, which changes
// when needs have been removed and all must be read again. A need with the score 0 shows that the set is whole.
type register struct {
	conn *redisconn.Conn
	keys keys

	stamps  map[depend.Need]depend.Stamp
	version version // that stamps has reached
}

// version names one state of the catalog.
type version struct {
	Edition string       `json:"edition"`
	Latest  depend.Stamp `json:"latest"`
}

func (r *register) scriptKeys() []string {
	return []string{r.keys.roll, r.keys.catalog, r.keys.deadlines}
}

func (r *register) declare(needs []depend.Need) error {
	for part := range slices.Chunk(needs, needsPerCall) {
		args := []any{(needLife + renewEvery).Microseconds()}
		for _, need := range part {
			text, _ := json.Marshal(need) // strings, numbers and booleans always encode
			args = append(args, text)
		}
		if err := r.conn.Run(declareScript, declareScript.Cmd(r.scriptKeys(), args...)); err != nil {
			return err
		}
	}
	return nil
}

// restore puts back what Redis may have lost, and has every member read the catalog again.
func (r *register) restore(needs []depend.Need) error {
	if err := r.declare(needs); err != nil {
		return err
	}
	markWhole := redisconn.Cmd(1, "zadd", r.keys.catalog, 0, "")
	return r.conn.Do(markWhole, redisconn.Cmd(1, "hset", r.keys.roll, "s:edition", keytext.Random()))
}

// read brings the copy up to a version, and returns the catalog of that.
func (r *register) read(target version, old *Catalog) (*Catalog, error) {
	if target == r.version {
		return old, nil
	}
	stamps, after := r.stamps, r.version.Latest
	if target.Edition != r.version.Edition {
		stamps, after, old = map[depend.Need]depend.Stamp{}, 0, &Catalog{}
	}
	var added []depend.Need
	for more := true; more; {
		page, err := r.page(r.keys.catalog, int64(after), int64(target.Latest))
		if err != nil {
			return nil, err
		}
		for _, stored := range page {
			after = depend.Stamp(stored.Score)
			if need, ok := parseNeed(stored); ok {
				stamps[need], added = after, append(added, need)
			}
		}
		more = len(page) == needsPerCall
	}
	r.stamps, r.version = stamps, target
	return old.With(added...), nil
}

// page returns the first members of a sorted set whose scores are above one number and up to another.
func (r *register) page(key string, above, upTo int64) ([]redis.Z, error) {
	scores := &redis.ZRangeBy{Min: "(" + strconv.FormatInt(above, 10), Max: strconv.FormatInt(upTo, 10), Count: needsPerCall}
	cmd := r.conn.Build().ZRangeByScoreWithScores(context.Background(), key, scores)
	if err := r.conn.Aside(0, cmd); err != nil {
		return nil, err
	}
	return cmd.Val(), nil
}

func parseNeed(stored redis.Z) (need depend.Need, ok bool) {
	text, _ := stored.Member.(string)
	err := json.Unmarshal([]byte(text), &need)
	return need, err == nil
}

// retire removes the needs that nobody has renewed. Their entries end with their stamps. A filter's snapshot has
// none, so it is reset first.
func (r *register) retire(now int64, resetFilter func(table, column string) error) error {
	for {
		overdue, err := r.page(r.keys.deadlines, 0, now)
		if err != nil || len(overdue) == 0 {
			return err
		}
		args := []any{keytext.Random(), now}
		for _, stored := range overdue {
			args = append(args, stored.Member)
			if need, _ := parseNeed(stored); need.Role == depend.AnnounceKeys && err == nil {
				err = resetFilter(need.Table, need.Column)
			}
		}
		if err == nil {
			err = r.conn.Run(retireScript, retireScript.Cmd(r.scriptKeys(), args...))
		}
		if err != nil || len(overdue) < needsPerCall {
			return err
		}
	}
}
