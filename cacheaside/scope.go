package cacheaside

import (
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
)

// Scope is a GORM scope that caches the queries that it is put on, with their preloads:
//
//	db.Scopes(cached).Preload("Tags").Where("category = ?", c).Find(&list)
//	gorm.G[Product](db, cached).Where("id = ?", id).First(ctx)
//
// An entry's key is the query's final SQL with its arguments, and a write invalidates only the entries whose
// answer it can change. The query returns what it would return uncached, and hooks run on a hit too. The only
// new errors are those of a miss that runs into Options.LoadWait or Options.LoadTimeout.
//
// A query that cannot be cached, such as one in a transaction, runs as usual, and Stats.Queries shows it with
// the reason. On a write a Scope has no effect.
type Scope func(*gorm.DB) *gorm.DB

// Scope returns a scope that caches under one policy. Make it once, at start-up. It panics if the policy is
// not valid, or has DependsOn or Bloom: a view needs a Query, and a scope uses the filters that the cache's
// lookups have declared.
func (c *Cache) Scope(policy Policy) Scope {
	scope, err := c.declareScope(Rules{Default: policy})
	if err != nil {
		panic(fmt.Sprintf("cacheaside: Scope: %v", err))
	}
	return scope.Mark
}

// NewScope is like Scope, but takes Rules, which can give tables their own policies, leave tables out, and
// cache reads in transactions. It returns an error where Scope would panic. Call it after your migrations,
// since a table that the database does not have is an error.
func (c *Cache) NewScope(rules Rules) (Scope, error) {
	scope, err := c.declareScope(rules)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: NewScope: %w", err)
	}
	return scope.Mark, nil
}

func (c *Cache) declareScope(rules Rules) (*readpath.Scope, error) {
	rules, err := rules.resolve()
	if err != nil {
		return nil, err
	}
	return lookup.DeclareScope(c.lookups, rules.forLookup(c))
}

// On returns a handle that is like db, but has the scope on every query. Give the handle to a repository to
// cache all its reads. Writes and transactions work through it as they do through db. Another scope on a
// single query takes precedence over the handle's.
func (s Scope) On(db *gorm.DB) *gorm.DB {
	// A Scope is only a function, so the *readpath.Scope behind it is recovered from a query that it has marked.
	marked := s(db.Session(&gorm.Session{NewDB: true}))
	return readpath.ScopeOn(marked).Session(db)
}

// ModifyStatement implements gorm.StatementModifier, which makes a Scope an option of gorm.G.
func (s Scope) ModifyStatement(stmt *gorm.Statement) { s(stmt.DB) }

// Build implements clause.Expression, which gorm.G requires of its options. It adds no SQL.
func (Scope) Build(clause.Builder) {}
