package journal

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// state is what a survey has found in the database. It is immutable.
type state struct {
	site
	usable bool
	// private is true if a query in the background could make the program's next one open a second, empty database.
	private bool
	altered uint64 // Journal.altered before the survey
	// These three are sets of tables, by name in lower case.
	watched   map[string]bool // has an intact trigger of ours
	rewritten map[string]bool // has one that is disabled, or that a rename has rewritten and may have mixed up
	complete  map[string]bool // has every trigger that Install gave it
	// missing names the tables that lack triggers of ours.
	missing []string
}

// summary returns a checksum by which instances compare their states. It has no spaces.
func (s *state) summary() string {
	return checksum(fmt.Sprint(s.usable, s.watched, s.rewritten, s.missing))
}

// SchemaChanged tells the Journal that DDL has run. No trigger is muted until the triggers have been listed again.
func (j *Journal) SchemaChanged() { j.altered.Add(1) }

// survey looks for the table and lists the triggers. If the database does not answer,
// what was known stands. Calls must not overlap.
func (j *Journal) survey(ctx context.Context) {
	if j.db == nil {
		return
	}
	old := j.state.Load()
	next := &state{altered: j.altered.Load()}
	var err error
	next.site, err = locate(ctx, j.db, j.dialect)
	if err != nil {
		return
	}
	next.private = next.inMemory && j.db.Stats().MaxOpenConnections != 1
	if next.exists && !next.private {
		err = j.inspect(ctx, next, !old.usable || j.reader.failing)
	}
	if err != nil && j.db.PingContext(ctx) != nil {
		return
	}
	next.usable = next.exists && !next.private && err == nil
	j.state.Store(next)
	j.warnOfNews(old, next, err)
}

// warnOfNews logs what is wrong, unless the last survey found it too.
func (j *Journal) warnOfNews(old, next *state, err error) {
	switch {
	case next.private && next.exists && !old.exists:
		j.logger.Warn("ginshield: the journal of a SQLite database in memory is used only after SetMaxOpenConns(1)")
	case err != nil && (old.usable || !old.exists):
		j.logger.Warn("ginshield: the journal cannot be used; "+
			"this role needs SELECT, INSERT, UPDATE and DELETE on "+tableName, "error", err)
	case old.exists && !next.exists:
		j.logger.Warn("ginshield: the journal has been removed")
	case len(next.missing) > 0 && !slices.Equal(old.missing, next.missing):
		j.logger.Warn("ginshield: triggers are missing, out of date or hidden from this role, "+
			"so other programs' writes may go unseen; "+
			"call cacheaside.InstallTriggers after each migration", "tables", next.missing)
	}
}

// inspect fills in what s says about triggers. If checkRights is true, it first checks that the role may write to
// the journal.
func (j *Journal) inspect(ctx context.Context, s *state, checkRights bool) error {
	if checkRights {
		err := run(ctx, j.db, []string{
			"EXPLAIN " + s.insertRow("0", joinCount, "", "''"),
			"EXPLAIN UPDATE " + s.table() + " SET data = '' WHERE id = 0",
			"EXPLAIN DELETE FROM " + s.table() + " WHERE id = 0",
		})
		if err != nil {
			return err
		}
	}
	triggers, err := listTriggers(ctx, j.db, s.site)
	if err != nil {
		return err
	}
	s.watched, s.rewritten = map[string]bool{}, map[string]bool{}
	working := map[[2]string]bool{}
	for _, t := range triggers {
		switch table := strings.ToLower(t.table); {
		case !t.ours():
		case t.intact():
			s.watched[table] = true
			working[[2]string{t.tableIn(s.site), t.name}] = true
		default:
			s.rewritten[table] = true
		}
	}
	const listsSQL = "SELECT table_name, data FROM %s WHERE id < 0 AND format = %d AND kind = '%s' ORDER BY 1"
	lists, err := dbschema.Query(ctx, j.db, fmt.Sprintf(listsSQL, s.table(), rowFormat, triggerList))
	s.complete = map[string]bool{}
	for _, list := range lists {
		lacks := func(name string) bool { return !working[[2]string{list[0], name}] }
		if !slices.ContainsFunc(strings.Fields(list[1]), lacks) {
			s.complete[sqlscan.TableName(list[0])] = true
		} else if j.hasTable(ctx, list[0]) {
			s.missing = append(s.missing, list[0])
		}
	}
	return err
}

// hasTable reports whether a table can be queried. name is already SQL, but is quoted afresh, since it comes from a
// row that anyone may have written.
func (j *Journal) hasTable(ctx context.Context, name string) bool {
	parts := mapped(strings.Split(name, "."), func(part string) string { return strings.Trim(part, "`\"") })
	_, err := dbschema.Query(ctx, j.db, "SELECT 1 FROM "+j.dialect.Quote(parts...)+" WHERE 1 = 0")
	return err == nil
}
