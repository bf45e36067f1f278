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

// maxResultBytes bounds the memory in which a load gathers a result, unless MaxValueBytes is more. Each caller of a
// query with a larger result runs the query for itself.
const maxResultBytes = 16 << 20

// ScopeName is what scopes are called in Stats. No Query can have it.
const ScopeName = "(scope)"

// ScopePolicy is the Policy of a scope, or of some of its tables.
type ScopePolicy struct {
	Policy
	// Lifetimes stands for the policy's times. It goes into the entries' keys, so that scopes which run the same
	// SQL but keep it for different times do not share entries.
	Lifetimes     string
	SecretColumns readset.Columns
}

// Rules is cacheaside.Rules, validated, in the form that the read path uses.
type Rules struct {
	Default ScopePolicy
	// For returns the policy of a query on some tables, or false if the rules leave one of the tables out.
	For func(tables []string) (ScopePolicy, bool)
	// LeavesOut reports whether the rules leave one of the tables out.
	LeavesOut func(tables []string) bool
	// CheckNames checks the names of tables and columns in the rules by table.
	CheckNames NamesCheck
	// Fingerprint is equal for rules with equal results of For.
	Fingerprint    string
	InTransactions bool
}

// selects answers a scope's queries. Underneath, each of its policies is a lookup whose key
// is a SELECT, and whose value is the rows that the driver returned for it.
type selects struct {
	// Lookup is the lookup of the default policy. It also counts the queries that get no policy.
	*Lookup[replay.Result, selectKey]
	rules      Rules
	checkRules func() error
	id         uint64 // equal for the scopes that can share their cached shapes
}

// DeclareScope returns a scope that caches queries by some rules.
func DeclareScope(env *Env, rules Rules) (*readpath.Scope, error) {
	checkRules := rules.CheckNames.untilPassed()
	if err := checkRules(); err != nil {
		return nil, err
	}
	l, err := env.declareSelects(rules.Default)
	if err != nil {
		return nil, err
	}
	id := maphash.Comparable(seed, l.reader) ^ maphash.String(seed, rules.Fingerprint)
	s := &selects{Lookup: l, rules: rules, checkRules: checkRules, id: id}
	return &readpath.Scope{
		Owner: env.Handle, Answer: s.answer, Player: env.scopes.player, Scans: env.scopes.scans,
		LeavesOut: rules.LeavesOut, SecretColumns: rules.Default.SecretColumns,
		InTransactions: rules.InTransactions && !env.DryRun, DryRun: env.DryRun,
	}, nil
}

// declareSelects returns the lookup that caches SELECTs under one policy.
func (e *Env) declareSelects(policy ScopePolicy) (*Lookup[replay.Result, selectKey], error) {
	identity := keytext.Digest(replay.Format + policy.Lifetimes)
	return Declare(e, Source[replay.Result, selectKey]{
		Kind: OfScope, Name: ScopeName, Identity: "scope " + identity, purges: depend.Purges(ScopeName + identity[:8]),
		Reads:         &readset.Query{Ignored: policy.Ignored, OrdinaryTablesOnly: true},
		SecretColumns: policy.SecretColumns, MaxBatch: 1, Query: OneByOne(e.recordSelect),
	}, policy.Policy)
}

// selectKey stands for a SELECT with its arguments. It holds only a digest of them: the load finds the SELECT
// itself in its context, under selectArgKey.
type selectKey struct {
	digest string
	label  string // the start of the SELECT's shape
}

// String returns the key as HotKey.Key shows it.
func (k selectKey) String() string { return k.label }

// declined is the error of a load that has met an obstacle.
type declined struct{ obstacle readset.Obstacle }

func (d declined) Error() string { return load.ErrDeclined.Error() + ": " + string(d.obstacle) }

func (declined) Unwrap() error { return load.ErrDeclined }

// obstacleOf returns the obstacle of a declined error, and "" for any other error.
func obstacleOf(err error) readset.Obstacle {
	if err == nil {
		return "" // spares a hit the allocation of d
	}
	var d declined
	errors.As(err, &d)
	return d.obstacle
}

// answer answers a scope's query from the cache or by a shared load, or else leaves it to the database. It is the
// readpath.Scope's Answer.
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
	for errors.Is(err, load.ErrAbandoned) { // the caller has joined a load just before that was abandoned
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

// decline counts a query as uncached, and returns the Answer that leaves it to the database.
func (s *selects) decline(p *profile, obstacle readset.Obstacle) readpath.Answer {
	s.countUncached(p, obstacle)
	p.noteCaller()
	return readpath.Answer{Spent: &p.passing}
}

// answerFailure deals with an error from shapeOf or from the read. An obstacle, or a failure that the query might
// not have without the cache, leaves the query to the database. Any other error goes to the caller.
func (s *selects) answerFailure(
	ctx context.Context, query *readpath.Select, failed *shape, err error,
) (readpath.Answer, error) {
	var failure *load.Error
	fromLoad := errors.As(err, &failure)
	switch met := obstacleOf(err); {
	case met != "":
		// The shape remembers the obstacle, so that its next queries start no load. TooLarge is an exception, since
		// other arguments may give a smaller result, but not in a dry run, which must not send large queries twice.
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
		// The transaction has a connection to run the query on, and must meet any error itself.
		return s.decline(failed.profile, readset.InTransaction), nil
	case fromLoad:
		return readpath.Answer{}, failure.Cause // as the driver has given it
	}
	return readpath.Answer{}, err
}

// read returns the result of a query of this shape, and the layer that has answered.
func (s *shape) read(ctx context.Context, who caller, query *readpath.Select) (replay.Result, Layer, error) {
	text := make([]byte, 0, 512)
	text = replay.AppendText(text, query.SQL)
	text = replay.AppendText(text, query.Database)
	text = strconv.AppendBool(text, query.Prepared)
	args, text, copied := replay.CopyArgs(text, query.Args)
	if !copied {
		return "", "", declined{readset.UnknownType}
	}
	query.Args = args
	who.values = append(who.values, contextValue{selectArgKey, query})
	who.tables, who.profile = s.tables, s.profile
	who.inTransaction, who.onReplica = query.InTransaction, query.OnReplica

	reads := [1]keyRead[replay.Result, selectKey]{{
		key:      selectKey{digest: keytext.Digest(string(text)), label: s.label},
		lifetime: &s.reader.policy.Lifetime,
		probe:    s.probeFor(query),
	}}
	err := s.reader.read(ctx, who, reads[:])
	if err == nil && !errors.Is(reads[0].err, gorm.ErrRecordNotFound) {
		err = reads[0].err
	}
	return reads[0].value, reads[0].layer, err
}

// recordSelect is a scope's loader: it sends the SELECT in its context, and records the rows. A result without rows
// is cached as a null marker.
func (e *Env) recordSelect(tx *gorm.DB, _ selectKey) (result replay.Result, err error) {
	ctx := tx.Statement.Context
	query, _ := ctx.Value(selectArgKey).(*readpath.Select)
	rows, err := query.Send(ctx) //nolint:rowserrcheck // Record does
	if err == nil {
		result, err = replay.Record(rows, max(maxResultBytes, e.Loads.MaxValueBytes))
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
