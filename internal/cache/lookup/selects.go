package lookup

import (
	"context"
	"errors"
	"hash/maphash"
	"strconv"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/keytext"
)

// maxResultBytes bounds the memory in which a load gathers a result. A larger one is left to its callers.
const maxResultBytes = 16 << 20

// ScopeName is what scopes are called in Stats. No Query can have it.
const ScopeName = "(scope)"

// ScopePolicy is the Policy of a scope, or of some of its tables.
type ScopePolicy struct {
	Policy
	// Lifetimes tells it from those that keep their entries for another time.
	Lifetimes     string
	SecretColumns readset.Columns
}

// Rules is the public one, checked.
type Rules struct {
	Default ScopePolicy
	// For returns the policy of a query on some tables, or false if one of those is left out.
	For func(tables []string) (ScopePolicy, bool)
	// LeavesOut reports the latter alone.
	LeavesOut func(tables []string) bool
	// CheckNames is of the names behind For.
	CheckNames NamesCheck
	// Fingerprint is equal for rules with equal results of For.
	Fingerprint    string
	InTransactions bool
}

// selects answers a scope's queries. Underneath, each of its policies is a lookup whose key
// is a SELECT, and whose value is the rows that the driver returned for it.
type selects struct {
	// Lookup is that of the default policy. It also counts the queries that get none.
	*Lookup[replay.Result, selectKey]
	rules      Rules
	checkRules func() error
	id         uint64 // equal for those that can share their shapes
}

// DeclareScope returns the scope of some rules.
func DeclareScope(env *Env, rules Rules) (*readpath.Scope, error) {
	checkRules := rules.CheckNames.untilPassed()
	if err := checkRules(); err != nil {
		return nil, err
	}
	l, err := env.declareSelects(rules.Default)
	if err != nil {
		return nil, err
	}
	s := &selects{l, rules, checkRules, maphash.Comparable(seed, l.reader) ^ maphash.String(seed, rules.Fingerprint)}
	return &readpath.Scope{
		Owner: env.Handle, Answer: s.answer, Player: env.scopes.player, Scans: env.scopes.scans,
		LeavesOut: rules.LeavesOut, SecretColumns: rules.Default.SecretColumns,
		InTransactions: rules.InTransactions && !env.DryRun, DryRun: env.DryRun,
	}, nil
}

func (c *Env) declareSelects(policy ScopePolicy) (*Lookup[replay.Result, selectKey], error) {
	identity := keytext.Digest(replay.Format + policy.Lifetimes)
	return Declare(c, Source[replay.Result, selectKey]{
		Kind: OfScope, Name: ScopeName, Identity: "scope " + identity, purges: depend.Purges(ScopeName + identity[:8]),
		Reads:         &readset.Query{Ignored: policy.Ignored, OrdinaryTablesOnly: true},
		SecretColumns: policy.SecretColumns, MaxBatch: 1, Query: OneByOne(c.recordSelect),
	}, policy.Policy)
}

// selectKey stands for a SELECT with its arguments. The load finds those in its context.
type selectKey struct {
	digest string
	label  string // the start of its shape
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

// answer is a readpath.Scope's.
func (s *selects) answer(ctx context.Context, own readpath.Select) (readpath.Answer, error) {
	query := &own
	if query.Obstacle != "" {
		return s.decline(s.env.scopes.profileOf(query.SQL), query.Obstacle), nil
	}
	if query.Load != nil {
		ctx = query.Load.In(ctx)
	}
	ctx, who, err := s.callerOf(ctx)
	if err != nil {
		return readpath.Answer{}, err
	}
	if who.passing != "" {
		return s.decline(s.env.scopes.profileOf(query.SQL), who.passing), nil
	}
	shape, err := s.shapeOf(ctx, query)
	if err != nil {
		return s.answerFailure(ctx, query, shape, err)
	}
	if shape.obstacle != "" {
		return s.decline(shape.profile, shape.obstacle), nil
	}
	result, layer, err := shape.read(ctx, who, query)
	for errors.Is(err, load.ErrAbandoned) { // it has joined a load just before the end of that
		result, layer, err = shape.read(ctx, who, query)
	}
	if err != nil {
		return s.answerFailure(ctx, query, shape, err)
	}
	if layer != FromDatabase {
		shape.profile.hits.Add(1)
	}
	return readpath.Answer{Result: result, Answered: layer == FromDatabase || !s.env.DryRun}, nil
}

// decline leaves a query to the database.
func (s *selects) decline(p *profile, obstacle readset.Obstacle) readpath.Answer {
	s.countUncached(p, obstacle)
	p.noteCaller()
	return readpath.Answer{Spent: &p.passing}
}

// answerFailure leaves a query to the database, unless the error is for its caller.
func (s *selects) answerFailure(
	ctx context.Context, query *readpath.Select, failed *shape, err error,
) (readpath.Answer, error) {
	var failure *load.Error
	fromLoad := errors.As(err, &failure)
	switch met := obstacleOf(err); {
	case met != "":
		// Other arguments may give a smaller result. But a dry run is not to send each large one twice.
		if fromLoad && (met != readset.TooLarge || s.env.DryRun) {
			s.env.scopes.keep(s.hash(query), &shape{obstacle: met, profile: failed.profile})
		}
		return s.decline(failed.profile, met), nil
	case s.env.DryRun && errors.As(err, new(mistake)):
		failed.profile.noteReading(failed.tables, err.Error())
		return s.decline(failed.profile, readset.Mistake), nil
	case s.env.Coordinator.Tasks.Stopped():
		return readpath.Answer{}, nil // a handle outlives its cache
	case query.InTransaction && ctx.Err() == nil && !errors.Is(err, ErrWrongHit):
		return s.decline(failed.profile, readset.InTransaction), nil // which has a connection, and must meet its own errors
	case fromLoad:
		return readpath.Answer{}, failure.Cause // as the driver has given it
	}
	return readpath.Answer{}, err
}

// read returns the result of a query of this shape, and the layer that has answered.
func (s *shape) read(ctx context.Context, who caller, query *readpath.Select) (replay.Result, Layer, error) {
	text := replay.AppendText(replay.AppendText(make([]byte, 0, 512), query.SQL), query.Database)
	text = strconv.AppendBool(text, query.Prepared)
	args, text, copied := replay.CopyArgs(text, query.Args)
	if !copied {
		return "", "", declined{readset.UnknownType}
	}
	query.Args = args
	who.values = append(who.values, contextValue{selectArgKey, query})
	who.tables, who.profile, who.inTransaction, who.onReplica = s.tables, s.profile, query.InTransaction, query.OnReplica

	key := selectKey{keytext.Digest(string(text)), s.label}
	reads := [1]keyRead[replay.Result, selectKey]{{key: key, lifetime: &s.reader.policy.Lifetime, probe: s.probeFor(query)}}
	err := s.reader.read(ctx, who, reads[:])
	if err == nil && !errors.Is(reads[0].err, gorm.ErrRecordNotFound) {
		err = reads[0].err
	}
	return reads[0].value, reads[0].layer, err
}

// recordSelect is a scope's loader. A result without rows is cached as a null marker.
func (c *Env) recordSelect(tx *gorm.DB, _ selectKey) (result replay.Result, err error) {
	ctx := tx.Statement.Context
	query, _ := ctx.Value(selectArgKey).(*readpath.Select)
	rows, err := query.Send(ctx) //nolint:rowserrcheck // Record does
	if err == nil {
		result, err = replay.Record(rows, max(maxResultBytes, c.Loads.MaxValueBytes))
	}
	switch {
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
