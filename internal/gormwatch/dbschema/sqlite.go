package dbschema

var sqlite = engine{
	stamp: "PRAGMA schema_version",
	// A table or a column that was dropped and made again leaves no trace. So every shape holds the version of
	// the schema less the number of its objects, which a CREATE leaves as it is, and any ALTER or DROP raises.
	tables: `SELECT 'main', name,
			CASE WHEN type = 'view' THEN 'view' WHEN sql LIKE 'create virtual%' THEN 'special'
				WHEN sql LIKE '%conflict%replace%' THEN 'replace' ELSE 'table' END,
			1, 1, sql || ' ' || (SELECT count(*) FROM pragma_index_list(m.name, 'main')) || ' ' || (
				(SELECT * FROM pragma_schema_version) - (SELECT count(*)
					FROM sqlite_master WHERE substr(name, 1, 7) <> 'sqlite_')), ''
		FROM sqlite_master m WHERE type IN ('table', 'view') AND substr(name, 1, 7) <> 'sqlite_'`,
	// To ask for the columns of a broken view, or of a virtual table without its module, is an error.
	// A column's collation is not listed, so if a table's SQL names an unknown one, all its columns get "other".
	columns: `SELECT 'main', m.name, c.name, c.type, c.pk > 0, c.hidden > 1,
			CASE WHEN replace(replace(replace(lower(m.sql), 'collate nocase', ''), 'collate binary', ''),
				'collate rtrim', '')
				LIKE '%collate %' THEN 'other' END, '', '', ''
		FROM (SELECT * FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'create virtual%' LIMIT -1) m,
			pragma_table_xinfo(m.name) c`,
	programs: `SELECT 'trigger', 'main', tbl_name, '', sql, '' FROM sqlite_master
		WHERE type = 'trigger' AND ` + usersTrigger("name") + `
		UNION ALL SELECT 'view', 'main', name, '', sql, ''
			FROM sqlite_master WHERE type = 'view' OR sql LIKE 'create virtual%'
		UNION ALL SELECT DISTINCT 'routine', '', name, 'readonly unreadable', '', '' FROM pragma_function_list
			WHERE NOT builtin AND flags & 2048 = 0`, // the program's own functions, unless they are deterministic
	keys: `SELECT f.id, 'main', m.name, f."from", 'main', f."table",
			COALESCE(f."to", (SELECT name FROM pragma_table_info(f."table", 'main') WHERE pk = f.seq + 1)),
				f.on_delete, f.on_update, 0
		FROM sqlite_master m, pragma_foreign_key_list(m.name, 'main') f WHERE m.type = 'table'`,
	session: []string{`SELECT 'like', 'a' LIKE 'A'
		UNION ALL SELECT 'order', * FROM pragma_reverse_unordered_selects
		UNION ALL SELECT 'zone',
			datetime(1736899200, 'unixepoch', 'localtime') || datetime(1752537600, 'unixepoch', 'localtime')
		UNION ALL SELECT 'in memory', file = '' FROM pragma_database_list WHERE name = 'main'
		UNION ALL SELECT 'unfit', 1 FROM pragma_read_uncommitted WHERE read_uncommitted
		UNION ALL SELECT 'unfit', 1 FROM sqlite_temp_master
			WHERE lower(tbl_name) IN (SELECT lower(name) FROM main.sqlite_master)`},
	settings: []string{
		"case_sensitive_like", "reverse_unordered_selects", "read_uncommitted",
		"full_column_names", "short_column_names",
	},
}
