package cacheaside

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/redisconn"
)

func (c *Cache) monitorConfig(dialect sqlscan.Dialect, cfg redisconn.Config) monitor.Config {
	monitorCfg := monitor.Config{
		Dialect: dialect, Key: cfg.Prefix + ":schema", Invalidate: c.schemaChanged, Flushes: c.coordinator.Resets,
		Tasks: c.coordinator.Tasks, Logger: cfg.Logger,
	}
	if !c.coordinator.InProcess() {
		monitorCfg.Store = c.coordinator.BackgroundStore
	}
	return monitorCfg
}

// schemaChanged invalidates the tables that a migration has changed. It is the monitor.Config's Invalidate,
// so opening is true while the instance has declared no lookup yet. Errors are ignored, because an
// invalidation that fails is sent again later.
func (c *Cache) schemaChanged(tables []string, opening bool) {
	invalidator := c.coordinator.Invalidator
	switch {
	case opening && c.coordinator.MemcachedAlone(): // without Redis, no catalog says how the tables are cached
		set := invalidator.NewChangeSet()
		set.PurgeAll(fleet.AnyTable)
		_ = invalidator.Invalidate(set)
	case !invalidator.NothingIsCached():
		set := invalidator.NewChangeSet()
		if slices.Contains(tables, fleet.AnyTable) {
			tables = slices.AppendSeq(tables, maps.Keys(set.Catalog().Tables))
		}
		_ = c.invalidateTables(set, tables)
	}
}

// keyspace returns the text that goes into the names of entries, so that instances share entries only if
// their databases give the same answers. It is no part of what writers publish, so a database that is reached
// in two ways is invalidated under both keyspaces.
func (c *Cache) keyspace() string {
	text := fleet.Protocol + c.driverOptions
	var others []string
	for _, d := range c.plugin.Databases() {
		others = append(others, d.Keyspace())
	}
	return text + strings.Join(sortedSet(others...), "")
}

var (
	timeOption = regexp.MustCompile(`[?&]_(loc|time\w*)=[^&]*`)
	lockOption = regexp.MustCompile(`(?i)[?&]_txlock=(immediate|exclusive)`)
)

// driverOptions returns the options of the connection string that tell SQLite's drivers how to read times.
// They apply only to a table's columns, so no probing query can reveal them.
func driverOptions(db *gorm.DB) string {
	return strings.Join(timeOption.FindAllString(sqliteDSN(db), -1), "")
}

// beginMayLock reports whether a transaction may take a lock as it begins. That is so on SQLite with _txlock
// set to immediate or exclusive. It is assumed of a SQLite pool that the program has opened itself, whose
// options cannot be seen.
func beginMayLock(db *gorm.DB) bool {
	dsn := sqliteDSN(db)
	return db.Name() == string(sqlscan.SQLite) && (dsn == "" || lockOption.MatchString(dsn))
}

// sqliteDSN returns the connection string of a SQLite database, and "" for any other database.
func sqliteDSN(db *gorm.DB) string {
	dialector := reflect.Indirect(reflect.ValueOf(db.Dialector))
	if db.Name() != string(sqlscan.SQLite) || dialector.Kind() != reflect.Struct {
		return ""
	}
	return dialector.FieldByName("DSN").String()
}

// checkNames returns an error if a policy names a table or a column that the database does not have. It
// reports false if that cannot be told yet, because the schema is unknown or no migration has run. list is
// what the error calls policy.DependsOn.
func (c *Cache) checkNames(list string, policy Policy) (checked bool, err error) {
	var tables []string
	for _, dependency := range policy.DependsOn {
		if name, isName := dependency.(string); isName {
			tables = append(tables, name)
		}
	}
	if len(tables)+len(policy.IgnoreColumns)+len(policy.SecretColumns) == 0 {
		return true, nil
	}
	schemas, known := c.schemasFor(tables)
	if !known {
		return false, nil
	}
	return true, cmp.Or(
		checkTables(list, tables, schemas),
		checkColumns("IgnoreColumns", policy.IgnoreColumns, schemas),
		checkColumns("SecretColumns", policy.SecretColumns, schemas),
	)
}

// schemasFor reads the schemas of the handle's databases. On MySQL they also cover the databases that qualify the
// given tables' names. It reports false if the main schema is unknown, or if no migration has run.
func (c *Cache) schemasFor(tables []string) (schemas []*dbschema.Schema, known bool) {
	var databases []string
	for _, name := range tables {
		database, _, _ := strings.Cut(name, ".")
		databases = append(databases, strings.Trim(database, "`"))
	}
	for _, d := range c.plugin.Databases() {
		if s := d.Lookup(databases); s != nil && !s.IsEmpty() {
			schemas = append(schemas, s)
		} else if d == c.monitor.Main {
			return nil, false
		}
	}
	return schemas, true
}

func checkTables(list string, names []string, schemas []*dbschema.Schema) error {
	for _, name := range names {
		hasTable := func(s *dbschema.Schema) bool { return len(s.Named(sqlscan.TableName(name))) > 0 }
		if !slices.ContainsFunc(schemas, hasTable) {
			return fmt.Errorf("%s: the database has no table %q", list, name)
		}
	}
	return nil
}

func checkColumns(list string, names []string, schemas []*dbschema.Schema) error {
	for _, name := range names {
		dot := strings.IndexByte(name, '.')
		table, column := name[:max(dot, 0)], name[dot+1:]
		if !slices.ContainsFunc(schemas, func(s *dbschema.Schema) bool { return s.HasColumn(table, column) }) {
			return fmt.Errorf("policy: %s: the database has no column %q", list, name)
		}
	}
	return nil
}
