package dbschema

import "strings"

// None of these queries takes a lock on a table of the program's, so none waits for a migration.
// Asking for the text of a view, a rule or a default would take one. So the queries make up a stand-in
// text, from the names of the tables and functions that the object refers to.

const (
	// postgresOwn follows an oid, and makes the condition that the object did not come with the server.
	postgresOwn = " >= 16384"

	postgresTables = `(SELECT c.*, n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't' AND c.oid` + postgresOwn + `)`

	// postgresUses finds what function p refers to, other than in a body that is stored as text: in an argument's
	// default, or in a body that the server has parsed.
	postgresUses = `FROM pg_depend d WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid`

	// postgresDependentTables is the tables that have the default, the check or the domain that d is about.
	// As a join it would take quadratic time under a plan that was made when the tables were few.
	postgresDependentTables = `ARRAY(SELECT adrelid FROM pg_attrdef WHERE tableoid = d.classid AND oid = d.objid
		UNION ALL SELECT conrelid FROM pg_constraint WHERE tableoid = d.classid AND oid = d.objid
		UNION ALL SELECT attrelid FROM pg_type t JOIN pg_attribute ON atttypid = t.oid
			WHERE t.tableoid = d.classid AND t.oid = d.objid AND t.typtype = 'd')`

	// postgresHarmless lists the functions of the extensions that are known to write no table.
	postgresHarmless = `(SELECT d.objid FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
		WHERE d.classid = 'pg_proc'::regclass AND d.refclassid = 'pg_extension'::regclass AND e.extname IN (
			'btree_gin', 'btree_gist', 'citext', 'cube', 'earthdistance',
				'fuzzystrmatch', 'hstore', 'intarray', 'ltree', 'moddatetime',
			'pg_stat_statements', 'pg_trgm', 'pgcrypto', 'postgis', 'tablefunc', 'unaccent', 'uuid-ossp', 'vector'))`
)

var postgresSettings = strings.Fields(`array_nulls backslash_quote bytea_output client_encoding datestyle
	default_text_search_config extra_float_digits gin_fuzzy_search_limit intervalstyle lc_monetary lc_numeric lc_time
	row_security search_path standard_conforming_strings timezone timezone_abbreviations transform_null_equals
	xmlbinary xmloption`)

// postgresVersions returns a query that sums up the row versions (xmin) of a catalog, whose alias must be x. Any
// DDL on the catalog's objects makes new versions.
func postgresVersions(from string) string {
	return "SELECT concat(count(*), ' ', sum(x.xmin::text::bigint)) FROM " + from
}

// postgresAddOns sums up what any query may use without naming it: extensions, and the dictionaries of text search.
var postgresAddOns = "SELECT concat((" + postgresVersions("pg_extension x") + "), ' ', (" +
	postgresVersions("pg_ts_config_map x") + "), ' ', (" + postgresVersions("pg_ts_dict x") + "))"

var postgres = engine{
	stamp: strings.Join([]string{
		postgresVersions("pg_class x WHERE relpersistence <> 't' AND oid" + postgresOwn),
		postgresVersions("pg_attribute x JOIN pg_class c ON c.oid = attrelid " +
			"WHERE relpersistence <> 't' AND attnum > 0 AND attrelid" + postgresOwn),
		postgresVersions("pg_proc x WHERE oid" + postgresOwn),
		postgresVersions("pg_operator x WHERE oid" + postgresOwn),
		postgresVersions("pg_cast x"), postgresVersions("pg_trigger x"), postgresVersions("pg_rewrite x"),
		postgresVersions("pg_constraint x"), postgresVersions("pg_attrdef x"), postgresVersions("pg_inherits x"),
		postgresVersions("pg_enum x"), postgresVersions("pg_namespace x"),
		postgresVersions("pg_auth_members x"), postgresVersions("pg_event_trigger x"),
		postgresAddOns, "SELECT concat(rolsuper, rolbypassrls, rolinherit) FROM pg_roles WHERE rolname = session_user",
	}, " UNION ALL "),

	tables: `SELECT c.nspname, c.relname,
			CASE c.relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'special' WHEN 'f' THEN 'foreign'
				ELSE CASE WHEN row_security_active(c.oid) THEN 'policy'
					WHEN c.relrowsecurity THEN 'exempt' ELSE 'table' END END,
			pg_table_is_visible(c.oid)::int, 1,
			concat_ws(' ', c.oid, c.relacl, c.relrowsecurity, c.relforcerowsecurity, (` + postgresAddOns + `),
				(SELECT sum(indexrelid::bigint) FROM pg_index WHERE indrelid = c.oid),
					(SELECT sum(oid::bigint) FROM pg_constraint WHERE conrelid = c.oid)),
			concat(has_schema_privilege(c.relnamespace, 'USAGE'),
				CASE WHEN NOT has_table_privilege(c.oid, 'SELECT') THEN
				ARRAY(SELECT has_column_privilege(c.oid, attnum, 'SELECT')
					FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum) END)
		FROM ` + postgresTables + ` c`,

	// The shape of an enum column includes the enum's labels. The shape of an array, a domain or a composite column
	// includes the versions of all enums and composite types.
	columns: `SELECT c.nspname, c.relname, a.attname,
			CASE WHEN t.typtype = 'e' THEN 'enum'
				WHEN t.typname = 'numeric' THEN format_type(t.oid, a.atttypmod) ELSE t.typname END,
			EXISTS (SELECT 1 FROM pg_constraint k
				WHERE k.conrelid = c.oid AND k.contype = 'p' AND a.attnum = ANY (k.conkey))::int,
			(a.attgenerated <> '')::int, CASE WHEN NOT l.collisdeterministic THEN 'other' END, '', '',
			concat_ws(' ', a.attnum, a.xmin, CASE
				WHEN t.typtype = 'e' THEN (SELECT string_agg(enumlabel, ',' ORDER BY enumsortorder)
					FROM pg_enum WHERE enumtypid = t.oid)
				WHEN t.oid` + postgresOwn + ` AND (t.typtype <> 'b' OR t.typelem <> 0) THEN (` +
		postgresVersions("pg_enum x") + `) ||
					(` +
		postgresVersions("pg_attribute x JOIN pg_class y ON y.oid = x.attrelid WHERE y.relkind = 'c'") + `) END)
		FROM ` + postgresTables + ` c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
		JOIN pg_type d ON d.oid = a.atttypid JOIN pg_type t ON t.oid = COALESCE(NULLIF(d.typbasetype, 0), d.oid)
		LEFT JOIN pg_collation l ON l.oid = a.attcollation`,

	programs: `SELECT 'trigger', c.nspname, c.relname,
			concat_ws(' ', CASE WHEN g.tgtype & 4 <> 0 THEN 'insert' END,
				CASE WHEN g.tgtype & 40 <> 0 THEN 'delete' END,
				CASE WHEN g.tgtype & 16 <> 0 THEN 'update' END,
					CASE WHEN g.tgtype & 66 <> 0 THEN 'before redirects' END),
			quote_ident(p.proname) || '()', replace(encode(g.tgargs, 'escape'), chr(92) || '000', ' ')
		FROM pg_trigger g JOIN ` + postgresTables + ` c ON c.oid = g.tgrelid JOIN pg_proc p ON p.oid = g.tgfoid
		WHERE (NOT g.tgisinternal OR p.oid` + postgresOwn + `) AND ` + usersTrigger("g.tgname") + `

		UNION ALL SELECT CASE WHEN c.relkind = 'm' THEN 'default'
			WHEN r.ev_type = '1' THEN 'view' ELSE 'rule' END, c.nspname, c.relname, '',
			concat_ws(' ', CASE WHEN strpos(r.ev_action::text, 'SQLVALUEFUNCTION') > 0 THEN 'current_date' END,
				(SELECT string_agg(DISTINCT '"' || replace(u.relname, '"', '""') || '"', ' ')
					FROM pg_depend d JOIN pg_class u ON u.oid = d.refobjid
					WHERE d.classid = 'pg_rewrite'::regclass
						AND d.objid = r.oid AND d.refclassid = 'pg_class'::regclass),
				(SELECT string_agg(DISTINCT quote_ident(p.proname) || '(x)', ' ')
					FROM regexp_matches(r.ev_action::text, 'funcid (\d+)', 'g') m JOIN pg_proc p ON p.oid = m[1]::oid)),
			r.xmin::text
		FROM pg_rewrite r JOIN ` + postgresTables + ` c ON c.oid = r.ev_class

		UNION ALL SELECT 'default', c.nspname, c.relname, 'insert update', quote_ident(p.proname) || '()', ''
		FROM pg_depend d JOIN pg_proc p ON p.oid = d.refobjid
			JOIN ` + postgresTables + ` c ON c.oid = ANY (` + postgresDependentTables + `)
		WHERE d.refclassid = 'pg_proc'::regclass
			AND d.classid IN ('pg_attrdef'::regclass, 'pg_constraint'::regclass, 'pg_type'::regclass)

		UNION ALL SELECT 'child', c.nspname, c.relname, '', k.relname, k.nspname
		FROM pg_inherits JOIN ` + postgresTables + ` c ON c.oid = inhparent
			JOIN ` + postgresTables + ` k ON k.oid = inhrelid

		UNION ALL SELECT 'routine', n.nspname, p.proname,
			concat_ws(' ', CASE WHEN p.provolatile <> 'v' AND p.prorettype <> 'trigger'::regtype
				OR l.lanname = 'internal'
					OR l.lanname = 'sql' AND p.prosrc = '' AND NOT EXISTS (SELECT ` + postgresUses +
		` AND d.refclassid IN ('pg_class'::regclass, 'pg_proc'::regclass))
					THEN 'readonly' END,
				CASE WHEN l.lanname NOT IN ('sql', 'plpgsql') OR p.prosrc = '' THEN 'unreadable' END,
				CASE WHEN p.prorettype = 'trigger'::regtype THEN 'trigger' END,
				(SELECT 'row' FROM pg_type t WHERE t.oid = p.proargtypes[0] AND t.typtype IN ('c', 'p'))),
			concat(p.prosrc, (SELECT string_agg(chr(10) || '; ' || quote_ident(u.proname) || '(x)', ''
				ORDER BY u.proname) FROM pg_proc u
				WHERE u.oid IN (SELECT d.refobjid ` + postgresUses + ` AND d.refclassid = 'pg_proc'::regclass))),
			concat(p.proconfig, CASE WHEN p.prosrc = '' THEN p.xmin::text END)
		FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
		WHERE p.oid` + postgresOwn + ` AND p.oid NOT IN ` + postgresHarmless + ` AND ` + usersTrigger("p.proname") + `

		UNION ALL SELECT 'operator', '', o.name, '', '', p.proname
		FROM (SELECT oid, oprname AS name, oprcode::oid AS code
			FROM pg_operator UNION ALL SELECT oid, '::', castfunc FROM pg_cast) o
		JOIN pg_proc p ON p.oid = o.code
		WHERE o.oid` + postgresOwn + ` AND p.provolatile <> 'i'

		UNION ALL SELECT 'event', '', '', '', '', p.proname FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid`,

	// A key of a partitioned table has a copy for each partition, which Schema.EffectsOf does not need.
	keys: `SELECT k.conname, cs.nspname, c.relname, ca.attname, ps.nspname, p.relname, pa.attname,
			k.confdeltype::text, k.confupdtype::text, (c.relrowsecurity OR p.relrowsecurity)::int
		FROM pg_constraint k CROSS JOIN unnest(k.conkey, k.confkey) WITH ORDINALITY AS pair (child, parent, place)
		JOIN pg_class c ON c.oid = k.conrelid JOIN pg_namespace cs ON cs.oid = c.relnamespace
		JOIN pg_class p ON p.oid = k.confrelid JOIN pg_namespace ps ON ps.oid = p.relnamespace
		JOIN pg_attribute ca ON ca.attrelid = c.oid AND ca.attnum = pair.child
		JOIN pg_attribute pa ON pa.attrelid = p.oid AND pa.attnum = pair.parent
		WHERE k.contype = 'f' AND k.conparentid = 0 AND c.relpersistence <> 't' ORDER BY pair.place`,

	session: []string{
		`SELECT name, current_setting(name, true) FROM unnest('{` +
			strings.Join(postgresSettings, ",") + `}'::text[]) name
		UNION ALL SELECT 'role', current_user::text
		UNION ALL SELECT 'replica', '1' WHERE pg_is_in_recovery()
		UNION ALL SELECT 'unfit', '1'
			FROM pg_depend d JOIN pg_class t ON t.oid = d.objid JOIN pg_class c ON c.relname = t.relname
			WHERE d.refclassid = 'pg_namespace'::regclass
				AND d.refobjid = pg_my_temp_schema() AND d.classid = 'pg_class'::regclass
			AND c.relpersistence <> 't' AND c.relkind IN ('r', 'p', 'v', 'm', 'f')`,
		`SELECT 'times', '2025-01-15'::timestamp,
			'2025-01-15 00:00+00'::timestamptz, '2025-07-15 00:00+00'::timestamptz`,
	},
	running: "SELECT extract(epoch FROM clock_timestamp() - query_start)::float8 FROM pg_stat_activity " +
		"WHERE state = 'active' AND usename = session_user AND pid <> pg_backend_pid()",
	settings: append(strings.Fields("authorization names role schema session_authorization xml zone"),
		postgresSettings...),
}
