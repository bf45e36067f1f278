package cacheaside

import (
	"context"
	"fmt"
	"hash/maphash"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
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
	player replay.Player
	scans  *replay.Scans
	quota  *load.Quota
	seed   maphash.Seed
	shapes *boundedmap.Map[uint64, *shape] // by a hash of the scope and the SQL, which may be long
}

func newScopes(env *load.Env, maxBytes int64) *scopes {
	return &scopes{replay.NewPlayer(), replay.NewScans(), load.NewQuota(env, maxBytes), maphash.MakeSeed(), boundedmap.New[uint64, *shape](maxShapes)}
}

func (s *scopes) close() {
	s.player.Close()
	s.quota.Close()
}

// shape is what a query's SQL says, whatever its arguments are. It is kept for a few
// seconds, so that a hit need not read the SQL. It is immutable.
type shape struct {
	obstacle readset.Obstacle
	label    string
	reader   *scopeReader
	until    int64 // Unix milliseconds

	// filtered is the reader with a filter that holds the values of one argument. It may be nil.
	filtered *scopeReader
	arg      int
	integer  bool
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
	made := &shape{obstacle: reading.Obstacle(), label: fmt.Sprintf("%.100s", query.SQL), reader: rd}
	if made.obstacle == "" {
		made.findFilter(reading.Query)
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
func (s *shape) findFilter(query *sqlscan.Query) {
	for _, key := range query.Keys() {
		for _, owner := range s.reader.cache.readers.all() {
			if col, filter := owner.filterOn(key.Table, key.Column); filter != nil {
				s.filtered, s.arg, s.integer = withFilter(s.reader, col.table(), filter), key.Arg, col.integer()
				return
			}
		}
	}
}

// filterOn returns the reader's filter, if it is of this column. A table of the same name in another schema has other rows.
func (rd *reader[V, K]) filterOn(table sqlscan.Table, name string) (*column, *bloom.Filter) {
	col := rd.source.column
	if rd.filter == nil || col.model.Table != strings.TrimPrefix(table.Schema+"."+table.Exact, ".") || !strings.EqualFold(col.field.DBName, name) {
		return nil, nil
	}
	return col, rd.filter
}

// withFilter returns a reader that shares all with a scope's, and asks a filter too. Like
// that of a Query, it sees a commit whose keys the filter may lack by the table's version key.
func withFilter(rd *scopeReader, table string, filter *bloom.Filter) *scopeReader {
	coordinator, need := rd.cache.coordinator, depend.Need{Role: depend.ReportWrites, Table: table}
	coordinator.Tracker.Require([]depend.Need{need})
	filtered, names := *rd, *rd.names
	names.tableVersions = []string{coordinator.Invalidator.StoreKey(invalidate.TableVersion(table))}
	filtered.names, filtered.filter, filtered.declaration = &names, filter, coordinator.Heartbeat.Add(cluster.ItemFor(need))
	return &filtered
}

// readerFor returns the reader for a query of this shape, and the query's key in that reader's filter.
func (s *shape) readerFor(query *gormwatch.Select) (rd *scopeReader, filterKey string) {
	if s.filtered != nil && query.Database == "" {
		if text, kind := colkey.InColumn(query.Args[s.arg], s.integer); kind == colkey.Integer || kind == colkey.Text {
			return s.filtered, colkey.Of(text)
		}
	}
	return s.reader, ""
}
