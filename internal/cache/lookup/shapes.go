package lookup

import (
	"context"
	"fmt"
	"hash/maphash"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	maxShapes = 4096
	// shapeTTL bounds the time for which a shape may lack a filter, or keep an obstacle that has passed.
	shapeTTL = 10 * time.Second
)

type scopeReader = reader[replay.Result, selectKey]

// scopes is what a cache's scopes share. It is safe for concurrent use.
type scopes struct {
	player    replay.Player
	scans     *replay.Scans
	memory    func() *memory // holds the entries of scopes and pages, and is made when it is first needed
	evictions atomic.Int64
	shapes    *boundedmap.Map[uint64, *shape] // by a hash of the scope and the SQL, which may be long
	profiles  profiles
}

// newScopes returns the shared state of a cache's scopes.
//
// The entries that scopes and pages keep in the store are bounded by those that they keep in memory. Refusing fills
// past a limit would let a flood of new queries shut the useful ones out. So an entry that memory evicts is removed
// from the store too, if this instance has put it there.
func newScopes(env *Env) *scopes {
	s := &scopes{player: replay.NewPlayer(), scans: replay.NewScans()}
	s.shapes = boundedmap.New[uint64, *shape](maxShapes)
	s.profiles = profiles{boundedmap.New[uint64, *profile](maxProfiles), sqlscan.Dialect(env.DB.Name())}
	removeFromStore := func(evicted *keptMeta) {
		if evicted.stored == nil {
			return
		}
		env.Coordinator.Tasks.Go(func() {
			<-evicted.stored
			_ = env.Loads.Store.Write(store.Item{Key: evicted.entryKey}) // a delete; if it fails, the entry expires
			s.evictions.Add(1)
		})
	}
	s.memory = sync.OnceValue(func() *memory { return newMemory(env.MaxScopeBytes, removeFromStore) })
	return s
}

// shape is what a query's SQL says, whatever its arguments are. It is kept for a few
// seconds, so that a hit need not read the SQL. It is immutable.
type shape struct {
	obstacle readset.Obstacle
	reader   *scopeReader // the reader of its tables' policy; nil with an obstacle
	profile  *profile
	label    string // for selectKey
	tables   []string
	until    int64 // when the shape expires, in Unix milliseconds

	// filter is some lookup's filter on a column that the query selects by, or nil. arg is the index of the
	// argument that holds the column's value.
	filter *filter
	arg    int
}

// Worth implements boundedmap.Entry. It is the time that the shape has left.
func (s *shape) Worth(now int64) float64 { return float64(s.until - now) }

// hash returns the key of a query's shape in scopes.shapes.
func (s *selects) hash(query *readpath.Select) uint64 {
	return maphash.Comparable(seed, query.Shape()) ^ s.id
}

// shapeOf returns a query's shape, and reads the SQL if the shape is not cached. An error means a mistake in the
// rules. The shape is returned even then, for its profile.
func (s *selects) shapeOf(ctx context.Context, query *readpath.Select) (_ *shape, err error) {
	if known := s.env.scopes.find(s.hash(query)); known != nil {
		return known, nil
	}
	reading := query.Understand(ctx)
	finding := reading.Finding()
	made := &shape{obstacle: finding.Obstacle, tables: reading.TableNames()}
	made.profile = s.env.scopes.profiles.of(query.SQL)
	made.label = fmt.Sprintf("%.100s", made.profile.shape())
	made.profile.noteReading(made.tables, finding.Because)
	if made.obstacle == "" {
		made.findFilter(s.env, reading.Query)
		err = s.applyRules(made)
	}
	if err == nil && query.Shape().IsIn(reading.Schema) {
		s.env.scopes.keep(s.hash(query), made)
	}
	return made, err
}

// applyRules gives a shape the reader of its tables' policy, or an obstacle.
func (s *selects) applyRules(made *shape) error {
	if err := s.checkRules(); err != nil {
		return fmt.Errorf("cacheaside: %w", mistake{err})
	}
	switch policy, isCached := s.rules.For(made.tables); {
	case !isCached:
		made.obstacle = readset.LeftOut
	case policy.Fingerprint == s.policy.Fingerprint:
		made.reader = s.reader
	default:
		l, err := s.env.declareSelects(policy)
		if err != nil {
			return fmt.Errorf("cacheaside: %w", mistake{err})
		}
		made.reader = l.reader
	}
	return nil
}

// profileOf returns the profile of a query that goes past the cache, and whose SQL therefore need not be
// understood.
func (s *scopes) profileOf(sql string) *profile {
	hash := maphash.String(seed, sql)
	known := s.find(hash)
	if known == nil {
		known = &shape{profile: s.profiles.of(sql)}
		s.keep(hash, known)
	}
	return known.profile
}

// find returns the cached shape under a hash, or nil if there is none or it has expired.
func (s *scopes) find(hash uint64) *shape {
	shard := s.shapes.Lock(hash)
	known, found := shard.Get(hash)
	shard.Unlock()
	if found && known.Worth(time.Now().UnixMilli()) > 0 {
		return known
	}
	return nil
}

// keep caches a shape for shapeTTL.
func (s *scopes) keep(hash uint64, made *shape) {
	now := time.Now()
	made.until = now.Add(shapeTTL).UnixMilli()
	shard := s.shapes.Lock(hash)
	defer shard.Unlock()
	_, found := shard.Get(hash)
	shard.Put(hash, made, found, now.UnixMilli())
}

// findFilter looks for a lookup whose filter has the values that the query selects by.
func (s *shape) findFilter(env *Env, query *sqlscan.Query) {
	for _, key := range query.Keys() {
		for _, owner := range env.readers.all() {
			if f := owner.filterOn(key.Table, key.Column); f != nil {
				s.filter, s.arg = f, key.Arg
				return
			}
		}
	}
}

// filterOn returns the reader's filter, if it is of this column. A table of the same name in another schema has
// other rows.
func (rd *reader[V, K]) filterOn(table sqlscan.Table, name string) *filter {
	if rd.filter == nil {
		return nil
	}
	c := rd.source.Column
	qualified := strings.TrimPrefix(table.Schema+"."+table.Exact, ".")
	if c.model.Table != qualified || !strings.EqualFold(c.field.DBName, name) {
		return nil
	}
	return rd.filter
}

// probeFor returns the question by which the shape's filter can rule out a query, or nil if it cannot.
func (s *shape) probeFor(query *readpath.Select) *probe {
	if s.filter == nil || query.Database != "" {
		return nil
	}
	text, kind := colkey.InColumn(query.Args[s.arg], s.filter.column.integer())
	if kind == colkey.Integer || kind == colkey.Text {
		return &probe{s.filter, text}
	}
	return nil
}
