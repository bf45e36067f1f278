package cacheaside

import (
	"fmt"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
)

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
// Stats.Queries shows it with the reason. On a write a Scope has no effect.
type Scope func(*gorm.DB) *gorm.DB

// Scope returns the scope of a policy. Make it once, at start-up. It panics if the policy is
// not valid, or has DependsOn or Bloom: views need a Query, and a scope uses the filters that
// the cache's lookups have declared.
func (c *Cache) Scope(policy Policy) Scope {
	scope, err := c.declareScope(Rules{Default: policy})
	if err != nil {
		panic(fmt.Sprintf("cacheaside: Scope: %v", err))
	}
	return scope.Mark
}

// NewScope is Scope with rules by table and for transactions. It returns an error where Scope would panic.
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

// On returns a handle that is like db, but has the scope on every query. Give it to a repository
// to cache all of that. Writes and transactions work through it as they do through db.
func (s Scope) On(db *gorm.DB) *gorm.DB {
	return readpath.ScopeOn(s(db.Session(&gorm.Session{NewDB: true}))).Session(db)
}

// ModifyStatement implements gorm.StatementModifier, which makes a Scope an option of gorm.G.
func (s Scope) ModifyStatement(stmt *gorm.Statement) { s(stmt.DB) }

// Build implements clause.Expression, for the same purpose. It adds no SQL.
func (Scope) Build(clause.Builder) {}
