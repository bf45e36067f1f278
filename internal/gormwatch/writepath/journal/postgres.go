package journal

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// The triggers on PostgreSQL share one function, and fire once for each statement.
// They keep their state in three settings that end with the transaction:
//
//	ginshield.muted  ",table,table,": the tables whose writes the plugin is following
//	ginshield.whole  the same for tables that have been journaled as a whole
//	ginshield.rows   the number of rows that the transaction has added to the journal
const (
	functionName = prefix + "record"
	rowsSoFar    = "concat('0', current_setting('ginshield.rows', true))::int"
)

var postgres = engine{
	locate: `SELECT COALESCE(n.nspname, current_schema()), (c.oid IS NOT NULL)::int, ` +
		`0, (current_setting('default_transaction_isolation') = 'serializable')::int
		FROM to_regclass('` + tableName + `') j LEFT JOIN pg_class c ON c.oid = j ` +
		`LEFT JOIN pg_namespace n ON n.oid = c.relnamespace`,
	listTriggers: `SELECT n.nspname, c.relname, g.tgname, CASE WHEN g.tgenabled NOT IN ('O', 'A') THEN 'disabled' END
		FROM pg_trigger g JOIN pg_class c ON c.oid = g.tgrelid JOIN pg_namespace n ON n.oid = c.relnamespace ` +
		`WHERE NOT g.tgisinternal`,
	lock:   []string{"SELECT pg_advisory_xact_lock(hashtext('" + tableName + "'))"},
	nextID: "DEFAULT",
	createTable: func(s site) []string {
		// An id is made of the transaction's id and a count. A sequence would change what lastval() tells the
		// program that is writing.
		id := "txid_current() * 1048576 + set_config('ginshield.rows', (" + rowsSoFar + " + 1)::text, true)::int"
		return []string{"CREATE TABLE IF NOT EXISTS " + s.table() + " (id bigint PRIMARY KEY DEFAULT " + id +
			", format smallint NOT NULL, kind text NOT NULL, table_name text NOT NULL, data text NOT NULL)"}
	},
	dropTable: func(s site) []string {
		return []string{"DROP FUNCTION IF EXISTS " + postgresFunction(s) + "()", "DROP TABLE IF EXISTS " + s.table()}
	},
	prepareTriggers: func(s site) []string {
		return []string{
			strings.NewReplacer(
				"{function}", postgresFunction(s),
				"{journal}", s.table(),
				"{journal's name}", literal(s.table()),
				"{rows so far}", rowsSoFar,
				// Ids repeat only after RESET ALL within a transaction, or in a restored database.
				"{on conflict}", "ON CONFLICT (id) DO UPDATE SET kind = 'table', table_name = '*'",
				"{format}", strconv.Itoa(rowFormat),
				"{max rows}", strconv.Itoa(invalidate.MaxKeys),
				"{max value}", strconv.Itoa(maxValue),
			).Replace(functionSQL),
			"REVOKE ALL ON FUNCTION " + postgresFunction(s) + "() FROM PUBLIC",
		}
	},
	triggersFor: postgresTriggers,
	dropTrigger: func(t trigger) string {
		table := sqlscan.Postgres.Quote(t.schema, t.table)
		return "DROP TRIGGER IF EXISTS " + sqlscan.Postgres.Quote(t.name) + " ON " + table
	},
	mute: func(tables []string) string {
		return "SET LOCAL ginshield.muted = " + literal(","+strings.Join(tables, ",")+",")
	},
	unmute: "SET LOCAL ginshield.muted = ''",
}

func postgresFunction(s site) string { return sqlscan.Postgres.Quote(s.schema, functionName) }

// functionSQL creates the function that all the triggers call. The function finds the table's columns at each call,
// so no migration can outdate it. It has its owner's rights, so a writer needs none on the journal. It calls none
// of the user's casts.
const functionSQL = `CREATE OR REPLACE FUNCTION {function}() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
  listed text := ',' || TG_ARGV[0] || ',';
  whole text := concat(current_setting('ginshield.whole', true));
  images text := CASE TG_OP WHEN 'INSERT' THEN 'new_rows' WHEN 'DELETE' THEN 'old_rows' ` +
	`ELSE '(TABLE old_rows UNION ALL TABLE new_rows)' END;
  changed bigint;
  keys text;
BEGIN
  IF strpos(concat(current_setting('ginshield.muted', true), whole), listed) > 0 ` +
	`OR to_regclass({journal's name}) IS NULL THEN
    RETURN NULL;
  ELSIF TG_OP = 'INSERT' THEN
    SELECT count(*) INTO changed FROM new_rows;
  ELSIF TG_OP <> 'TRUNCATE' THEN
    SELECT count(*) INTO changed FROM old_rows;
  END IF;
  IF changed = 0 THEN
    RETURN NULL;
  ELSIF {rows so far} > 2 * {max rows} OR TG_OP IN ('INSERT', 'UPDATE') AND changed > {max rows} THEN
    INSERT INTO {journal} VALUES (DEFAULT, {format}, 'table', TG_ARGV[0], '') {on conflict};
    PERFORM set_config('ginshield.whole', whole || listed, true);
  ELSIF TG_OP = 'TRUNCATE' OR changed > {max rows} THEN
    INSERT INTO {journal} VALUES (DEFAULT, {format}, 'deletes', TG_ARGV[0], '') {on conflict};
  ELSE
    SELECT string_agg(format('%L || encode(%s, ''hex'')', a.attname || '=', format(CASE t.typname
        WHEN 'bytea' THEN 'substr(COALESCE(r.%I, ''''), 1, {max value})'
        ELSE 'convert_to(left(concat(r.%I), {max value}), %L)' END,
      a.attname, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)), ' || '','' || ')
    INTO keys FROM pg_attribute a JOIN pg_type d ON d.oid = a.atttypid ` +
	`JOIN pg_type t ON t.oid = COALESCE(NULLIF(d.typbasetype, 0), d.oid)
    WHERE a.attrelid = TG_RELID AND a.attname !~ '[,=]'
      AND (t.typtype = 'e' ` +
	`OR t.typname IN ('int2', 'int4', 'int8', 'text', 'varchar', 'bpchar', 'citext', 'uuid', 'bytea'))
      AND a.attnum IN (SELECT unnest(indkey::int2[]) FROM pg_index WHERE indrelid = TG_RELID
        UNION ALL SELECT unnest(conkey) FROM pg_constraint WHERE conrelid = TG_RELID AND contype = 'f');
    EXECUTE format('INSERT INTO %s (format, kind, table_name, data) SELECT {format}, $1, $2, %s FROM %s r %s',
      {journal's name}, COALESCE(keys, ''''''), images, $$ {on conflict} $$)
      USING lower(TG_OP), TG_ARGV[0];
  END IF;
  RETURN NULL;
END
$body$`

// postgresTreeSQL gives a table, and then its partitions and child tables. Each needs triggers, since a statement
// fires only those of the table that it names.
const postgresTreeSQL = `WITH RECURSIVE tree (oid, depth) AS (
		SELECT to_regclass($1)::oid, 0 UNION SELECT inhrelid, depth + 1 FROM pg_inherits JOIN tree ON inhparent = oid)
	SELECT n.nspname, c.relname, c.relkind::text ` +
	`FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
	WHERE c.relkind IN ('r', 'p', 'f') ORDER BY depth, 1, 2`

func postgresTriggers(ctx context.Context, conn gorm.ConnPool, s site, table string) (triggers []trigger, err error) {
	tree, err := dbschema.Query(ctx, conn, postgresTreeSQL, s.dialect.Quote(strings.Split(table, ".")...))
	for _, row := range tree {
		if row[2] == "f" { // writes through its parent would fail
			return nil, fmt.Errorf("%s is a foreign table, which cannot have these triggers", row[1])
		}
		add := func(event, referencing string) {
			definition := fmt.Sprintf("AFTER %s ON %s%s FOR EACH STATEMENT EXECUTE FUNCTION %s(%s)", event,
				s.dialect.Quote(row[0], row[1]), referencing, postgresFunction(s), literal(sqlscan.TableName(table)))
			triggers = append(triggers, newTrigger(row[0], row[1], event, definition))
		}
		for _, c := range changes {
			images := mapped(c.images, func(image string) string { return image + " TABLE AS " + image + "_rows" })
			add(c.event(), " REFERENCING "+strings.Join(images, " "))
		}
		add("TRUNCATE", "")
	}
	return triggers, err
}
