package cacheaside

import (
	"errors"
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/replay"
	"github.com/ginshield/ginshield/internal/keytext"
)

// scopeName is what scopes are called in Stats. No Query can have it.
const scopeName = "(scope)"

// Scope caches the queries that it is put on, with their preloads:
//
//	db.Scopes(cached).Preload("Tags").Where("category = ?", c).Find(&list)
//	gorm.G[Product](db, cached).Where("id = ?", id).First(ctx)
//
// A query's final SQL and its arguments are its key, and a write invalidates it as it would
// a Query. It gives what it would give uncached, hooks included, unless a miss runs into
// Options.LoadWait or LoadTimeout.
//
// One that cannot be cached, such as one in a transaction, runs as usual, and
// LookupStats.Uncached counts it with the reason. On a write a Scope has no effect.
type Scope func(*gorm.DB) *gorm.DB

// Scope returns the scope of a policy. Make it once, at start-up. It panics if the policy is
// not valid, or has DependsOn or Bloom: views need a Query, and a scope uses the filters that
// the cache's lookups have declared.
func (c *Cache) Scope(policy Policy) Scope {
	l, err := c.declareScope(policy)
	if err != nil {
		panic(fmt.Sprintf("cacheaside: Scope: %v", err))
	}
	return (&gormwatch.Scope{Owner: c.plugin, Answer: selects{l}.answer, Player: c.scopes.player, Scans: c.scopes.scans}).Mark
}

func (c *Cache) declareScope(policy Policy) (*Lookup[replay.Result, selectKey], error) {
	if len(policy.DependsOn) > 0 || policy.Bloom != (Bloom{}) {
		return nil, errors.New("policy: DependsOn and Bloom are for lookups; a scope uses the filter that ByID declares")
	}
	policy, err := policy.resolve()
	if err != nil {
		return nil, err
	}
	// Two scopes may run the same SQL, and one must not be served what the other keeps for longer.
	identity := keytext.Digest(fmt.Sprint(replay.Format, policy.TTL, policy.NullTTL, policy.HardTTL, policy.Refresh, policy.MaxStale))
	return declare(c, source[replay.Result, selectKey]{
		kind: ofScope, name: scopeName, identity: "scope " + identity, scope: invalidate.LookupScope("scope:" + identity[:8]),
		reads:  &readset.Query{Ignored: policy.IgnoreColumns, OrdinaryTablesOnly: true},
		secret: policy.SecretColumns, maxBatch: 1, query: oneByOne(c.recordSelect),
	}, policy)
}

// On returns a handle that is like db, but has the scope on every query. Give it to a repository
// to cache all of that. Writes and transactions work through it as they do through db.
func (s Scope) On(db *gorm.DB) *gorm.DB {
	return gormwatch.ScopeOn(s(db.Session(&gorm.Session{NewDB: true}))).Session(db)
}

// ModifyStatement implements gorm.StatementModifier, which makes a Scope an option of gorm.G.
func (s Scope) ModifyStatement(stmt *gorm.Statement) { s(stmt.DB) }

// Build implements clause.Expression, for the same purpose. It adds no SQL.
func (Scope) Build(clause.Builder) {}
