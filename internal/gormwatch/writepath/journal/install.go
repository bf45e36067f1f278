package journal

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

var (
	errNoTable = errors.New("the database has no such table; " +
		"a view cannot have these triggers, but the tables behind it can")
	errUnfitName = errors.New(`its name has a comma, "=" or a backslash, or starts with ` + prefix)
)

// A plan returns the statements that a database needs.
type plan func(ctx context.Context, conn gorm.ConnPool, s site) ([]string, error)

// Install creates the journal's table, and the triggers on the given tables. It skips whatever is already in place.
func Install(db *gorm.DB, tables []string) error {
	if sqlscan.Dialect(db.Name()) != sqlscan.Postgres || len(tables) < 2 {
		return migrate(db, installPlan(tables, false))
	}
	// On PostgreSQL each table gets its own transaction, since one that locked two could deadlock with a writer.
	statements, err := statementsOf(db, installPlan(tables, false))
	for i := 0; i < len(tables) && len(statements) > 0 && err == nil; i++ {
		err = migrate(db, installPlan(tables[i:i+1], false))
	}
	return err
}

// SQL returns the statements that Install would run if nothing were in place yet.
func SQL(db *gorm.DB, tables []string) ([]string, error) {
	return statementsOf(db, installPlan(tables, true))
}

// Remove drops all that Install has created. Each trigger has a transaction to itself; see Install.
func Remove(db *gorm.DB) error {
	statements, err := statementsOf(db, removePlan)
	for i := 0; err == nil && strings.HasPrefix(statements[i], "DROP TRIGGER"); i++ {
		dropOne := func(context.Context, gorm.ConnPool, site) ([]string, error) { return statements[i : i+1], nil }
		err = migrate(db, dropOne)
	}
	if err != nil {
		return err
	}
	return migrate(db, removePlan)
}

func removePlan(ctx context.Context, conn gorm.ConnPool, s site) (statements []string, err error) {
	present, err := listTriggers(ctx, conn, s)
	for _, t := range present {
		if t.ours() {
			statements = append(statements, s.dropTrigger(t))
		}
	}
	return append(statements, s.dropTable(s)...), err
}

// installPlan returns the plan that creates the journal and the triggers on tables. If everything is true, the plan
// includes what is already in place.
func installPlan(tables []string, everything bool) plan {
	return func(ctx context.Context, conn gorm.ConnPool, s site) ([]string, error) {
		present, err := listTriggers(ctx, conn, s)
		if err != nil {
			return nil, err
		}
		in := installer{site: s, present: present, everything: everything, done: map[string]bool{}}
		for _, table := range tables {
			if err := in.watch(ctx, conn, table); err != nil {
				return nil, fmt.Errorf("table %q: %w", table, err)
			}
		}
		var first []string
		if everything || !s.exists {
			first = s.createTable(s)
		}
		if len(in.statements) > 0 && s.prepareTriggers != nil {
			first = append(first, s.prepareTriggers(s)...)
		}
		return append(first, in.statements...), nil
	}
}

// installer collects the statements for the triggers.
type installer struct {
	site
	present    []trigger
	everything bool
	done       map[string]bool // the tables whose triggers are replaced, as SQL
	statements []string
}

// watch adds the statements that give a table the triggers that journal its changes, unless it has them.
func (in *installer) watch(ctx context.Context, conn gorm.ConnPool, table string) error {
	if !isPlain(table) || strings.HasPrefix(sqlscan.TableName(table), prefix) {
		return errUnfitName
	}
	wanted, err := in.triggersFor(ctx, conn, in.site, table)
	if err != nil {
		return err
	} else if len(wanted) == 0 {
		return errNoTable
	}
	incomplete := false
	for _, t := range wanted {
		on := t.tableIn(in.site)
		elsewhere := func(other trigger) bool { return !other.ours() || other.tableIn(in.site) != on }
		has := slices.DeleteFunc(slices.Clone(in.present), elsewhere)
		needs := slices.DeleteFunc(slices.Clone(wanted), elsewhere)
		upToDate := len(has) == len(needs) && slices.Equal(intactNames(has), intactNames(needs))
		if in.everything || !in.exists || !upToDate {
			incomplete = true
			in.replace(on, has, needs)
		}
	}
	// The table may have been written while it lacked the triggers, so journal a change to all of it.
	if incomplete {
		in.statements = append(in.statements, in.insertRow(in.nextID, anyChange, sqlscan.TableName(table), "''"))
	}
	return nil
}

func intactNames(triggers []trigger) (names []string) {
	for _, t := range triggers {
		if t.intact() {
			names = append(names, t.name)
		}
	}
	slices.Sort(names)
	return names
}

// replace gives one table the triggers that it needs, and lists them in the journal.
func (in *installer) replace(table string, has, needs []trigger) {
	if in.done[table] {
		return
	}
	in.done[table] = true
	drops := mapped(slices.Concat(has, needs), in.dropTrigger)
	slices.Sort(drops)
	in.statements = append(in.statements, slices.Compact(drops)...)
	for _, t := range needs {
		in.statements = append(in.statements, "CREATE TRIGGER "+in.dialect.Quote(t.name)+" "+t.definition)
	}
	id := strconv.FormatInt(-1-int64(crc32.ChecksumIEEE([]byte(table))), 10)
	in.statements = append(in.statements,
		"DELETE FROM "+in.table()+" WHERE id = "+id,
		in.insertRow(id, triggerList, table, literal(strings.Join(intactNames(needs), " "))))
}
