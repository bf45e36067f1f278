package lookup

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/replay"
	"github.com/ginshield/ginshield/internal/keytext"
)

// maxResultBytes bounds the memory in which a load gathers a result. A larger one is left to its callers.
const maxResultBytes = 16 << 20

// selects answers a scope's queries. Underneath, a scope is a lookup whose key is a
// SELECT, and whose value is the rows that the driver returned for it.
type selects struct {
	*Lookup[replay.Result, selectKey]
}

// ScopeName is what scopes are called in Stats. No Query can have it.
const ScopeName = "(scope)"

// DeclareScope returns the scope of a policy. Lifetimes tells it from those that keep their entries for another time.
func DeclareScope(env *Env, policy Policy, lifetimes string, secret readset.Columns) (*gormwatch.Scope, error) {
	identity := keytext.Digest(replay.Format + lifetimes)
	l, err := Declare(env, Source[replay.Result, selectKey]{
		Kind: OfScope, Name: ScopeName, Identity: "scope " + identity, purges: depend.Purges(ScopeName + identity[:8]),
		Reads:  &readset.Query{Ignored: policy.Ignored, OrdinaryTablesOnly: true},
		Secret: secret, MaxBatch: 1, Query: OneByOne(env.recordSelect),
	}, policy)
	if err != nil {
		return nil, err
	}
	return &gormwatch.Scope{Owner: env.Plugin, Answer: selects{l}.answer, Player: env.scopes.player, Scans: env.scopes.scans}, nil
}

// selectKey stands for a SELECT with its arguments. The load finds those in its context.
type selectKey struct {
	digest string
	label  string // the start of the SQL
}

// String gives HotKey.Key.
func (k selectKey) String() string { return k.label }

// declined is the error of a load that has met an obstacle.
type declined struct{ obstacle readset.Obstacle }

func (d declined) Error() string { return load.ErrDeclined.Error() + ": " + string(d.obstacle) }

func (declined) Unwrap() error { return load.ErrDeclined }

// obstacleOf is empty unless err is declined.
func obstacleOf(err error) readset.Obstacle {
	if err == nil {
		return "" // without the allocation of d
	}
	var d declined
	errors.As(err, &d)
	return d.obstacle
}

// answer is a gormwatch.Scope's.
func (s selects) answer(ctx context.Context, query gormwatch.Select) (_ replay.Result, answered bool, _ error) {
	result, err := s.result(ctx, query)
	for errors.Is(err, load.ErrAbandoned) { // it has joined a load just before the end of that
		result, err = s.result(ctx, query)
	}
	if err == nil {
		return result, true, nil
	}
	if met := obstacleOf(err); met != "" {
		s.counts.Uncached.Add(string(met))
		return "", false, nil
	}
	if s.env.Coordinator.Tasks.Stopped() {
		return "", false, nil // a handle outlives its cache
	}
	if failure := (*load.Error)(nil); errors.As(err, &failure) {
		err = failure.Cause // as the driver has given it
	}
	return "", false, err
}

func (s selects) result(ctx context.Context, own gormwatch.Select) (replay.Result, error) {
	c, query := s.env, &own
	if query.Obstacle != "" {
		return "", declined{query.Obstacle}
	}
	ctx, who, err := s.callerOf(ctx)
	if err != nil {
		return "", err
	} else if who.passing != "" {
		return "", declined{readset.Obstacle(who.passing)}
	}
	shape := c.scopes.shapeOf(ctx, s.reader, query)
	if shape.obstacle != "" {
		return "", declined{shape.obstacle}
	}
	text := replay.AppendText(replay.AppendText(make([]byte, 0, 512), query.SQL), query.Database)
	var copied bool
	if query.Args, text, copied = replay.CopyArgs(text, query.Args); !copied {
		return "", declined{readset.UnknownType}
	}
	who.values, who.tables = append(who.values, contextValue{selectArgKey, query}), shape.tables

	key := selectKey{keytext.Digest(string(text)), shape.label}
	reads := [1]keyRead[replay.Result, selectKey]{{key: key, lifetime: &s.policy.Lifetime, probe: shape.probeFor(query)}}
	if err = s.read(ctx, who, reads[:]); err == nil && !errors.Is(reads[0].err, gorm.ErrRecordNotFound) {
		err = reads[0].err
	}
	if met := obstacleOf(err); met != "" && met != readset.TooLarge { // which depends on the arguments
		c.scopes.noteObstacle(s.reader, query, met)
	}
	return reads[0].value, err
}

// recordSelect is a scope's loader. A result without rows is cached as a null marker.
func (c *Env) recordSelect(tx *gorm.DB, _ selectKey) (result replay.Result, err error) {
	ctx := tx.Statement.Context
	query, _ := ctx.Value(selectArgKey).(*gormwatch.Select)
	rows, err := query.Send(ctx) //nolint:rowserrcheck // Record does
	if err == nil {
		result, err = replay.Record(rows, max(maxResultBytes, c.Loads.MaxValueBytes))
	}
	switch {
	case errors.As(err, new(gormwatch.SecretError)):
		err = declined{readset.HasSecret}
	case err != nil && errors.Is(context.Cause(ctx), load.ErrAbandoned):
		err = load.ErrAbandoned
	case errors.Is(err, replay.ErrUnknownType):
		err = declined{readset.UnknownType}
	case errors.Is(err, replay.ErrTooLarge):
		err = declined{readset.TooLarge}
	case err == nil && result == "":
		err = gorm.ErrRecordNotFound
	}
	return result, err
}
