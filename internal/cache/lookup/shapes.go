package lookup

import (
	"context"
	"fmt"
	"hash/maphash"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/replay"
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
	memory    *memory
	evictions atomic.Int64
	seed      maphash.Seed
	shapes    *boundedmap.Map[uint64, *shape] // by a hash of the scope and the SQL, which may be long
}

// newScopes bounds what they keep in the store by what they keep in memory. Refusing fills past a limit would
// let a flood of new queries shut the useful ones out. So an entry that memory evicts is removed from the store too,
// if this instance has put it there.
func newScopes(env *Env) *scopes {
	s := &scopes{player: replay.NewPlayer(), scans: replay.NewScans(), seed: maphash.MakeSeed()}
	s.shapes = boundedmap.New[uint64, *shape](maxShapes)
	s.memory = newMemory(env.MaxScopeBytes, func(evicted *place) {
		if evicted.stored == nil {
			return
		}
		env.Coordinator.Tasks.Go(func() {
			<-evicted.stored
			_ = env.Loads.Store.Write(store.Item{Key: evicted.entryKey}) // otherwise it expires
			s.evictions.Add(1)
		})
	})
	return s
}

// shape is what a query's SQL says, whatever its arguments are. It is kept for a few
// seconds, so that a hit need not read the SQL. It is immutable.
type shape struct {
	obstacle readset.Obstacle
	label    string
	tables   []string
	until    int64 // Unix milliseconds

	// filter holds the values of one argument. It may be nil.
	filter *filter
	arg    int
}

func (s *shape) Worth(now int64) float64 { return float64(s.until - now) }

func (s *scopes) hash(rd *scopeReader, query gormwatch.Shape) uint64 {
	type id struct {
		reader *scopeReader
		query  gormwatch.Shape
	}
	return maphash.Comparable(s.seed, id{rd, query})
}

func (s *scopes) shapeOf(ctx context.Context, rd *scopeReader, query *gormwatch.Select) *shape {
	hash := s.hash(rd, query.Shape())
	shard := s.shapes.Lock(hash)
	known, found := shard.Get(hash)
	shard.Unlock()
	if found && known.Worth(time.Now().UnixMilli()) > 0 {
		return known
	}
	reading := query.Understand(ctx)
	made := &shape{obstacle: reading.Obstacle(), label: fmt.Sprintf("%.100s", query.SQL), tables: reading.TableNames()}
	if made.obstacle == "" {
		made.findFilter(rd.env, reading.Query)
	}
	if current := query.Shape(); current.IsIn(reading.Schema) {
		s.keep(s.hash(rd, current), made)
	}
	return made
}

// noteObstacle keeps one that only a load could find.
func (s *scopes) noteObstacle(rd *scopeReader, query *gormwatch.Select, obstacle readset.Obstacle) {
	s.keep(s.hash(rd, query.Shape()), &shape{obstacle: obstacle})
}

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
	c := rd.source.Column
	if rd.filter == nil || c.model.Table != strings.TrimPrefix(table.Schema+"."+table.Exact, ".") || !strings.EqualFold(c.field.DBName, name) {
		return nil
	}
	return rd.filter
}

// probeFor returns what a filter can be asked of a query of this shape, or nil.
func (s *shape) probeFor(query *gormwatch.Select) *probe {
	if s.filter == nil || query.Database != "" {
		return nil
	}
	text, kind := colkey.InColumn(query.Args[s.arg], s.filter.column.integer())
	if kind == colkey.Integer || kind == colkey.Text {
		return &probe{s.filter, text}
	}
	return nil
}
