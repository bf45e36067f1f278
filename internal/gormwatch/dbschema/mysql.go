package dbschema

import (
	"context"
	"encoding/hex"
	"slices"
	"strings"

	"gorm.io/gorm"
)

// mysqlTimes selects a time in winter and one in summer, which show the zone in which the driver reads times.
const mysqlTimes = "CAST('2025-01-15' AS datetime), CAST('2025-07-15' AS datetime)"

var mysqlSettings = strings.Fields(`autocommit character_set_client character_set_connection character_set_results
	collation_connection default_regex_flags default_week_format div_precision_increment group_concat_max_len
	lc_time_names max_sort_length old_mode sql_auto_is_null sql_mode sql_select_limit system_versioning_asof time_zone`)

var mysql = engine{
	// These status variables count statements as they start, on the whole server; see Stamp.
	stamp: `SHOW GLOBAL STATUS WHERE Variable_name REGEXP '^Com_(alter|create|drop|rename|grant|revoke)'
		AND Variable_name NOT LIKE '%temporary%'`,
	tables: `SELECT table_schema, table_name,
			CASE WHEN table_type = 'VIEW' OR engine = 'MRG_MyISAM' THEN 'view'
				WHEN table_type = 'SEQUENCE' OR engine IN ('FEDERATED', 'CONNECT', 'SPIDER') THEN 'foreign'
				WHEN table_type <> 'BASE TABLE' THEN 'special' ELSE 'table' END,
			table_schema = {current}, engine IS NULL
				OR engine IN (SELECT engine FROM information_schema.engines WHERE transactions = 'YES'),
			concat_ws(' ', engine, CASE WHEN table_type <> 'VIEW' THEN unix_timestamp(create_time) END), ''
		FROM information_schema.tables WHERE table_schema IN ({databases}) AND table_type NOT LIKE 'TEMPORARY%'`,
	columns: `SELECT table_schema, table_name, column_name, column_type, column_key = 'PRI',
			extra LIKE '% generated%' OR extra LIKE '%on update%', collation_name, character_maximum_length,
			concat_ws(' ', is_nullable, IF(column_key = '', NULL, 'indexed'), privileges),
				concat(ordinal_position, column_key)
		FROM information_schema.columns WHERE table_schema IN ({databases})`,
	programs: `SELECT 'trigger', event_object_schema, event_object_table,
		lower(concat(event_manipulation, ' ', action_timing)),
			CAST(action_statement AS BINARY), ''
		FROM information_schema.triggers
			WHERE event_object_schema IN ({databases}) AND ` + usersTrigger("trigger_name") + `
		UNION ALL SELECT 'view', table_schema, table_name, '', CAST(view_definition AS BINARY), ''
		FROM information_schema.views WHERE table_schema IN ({databases})
		UNION ALL SELECT 'routine', routine_schema, routine_name, '',
			CAST(routine_definition AS BINARY), unix_timestamp(last_altered)
		FROM information_schema.routines WHERE routine_schema IN ({databases})`,
	// MariaDB hides a key's actions from a role that has its grants table by table. To take them
	// for CASCADE invalidates the same rows as any action would.
	keys: `SELECT k.constraint_name, k.table_schema, k.table_name,
		k.column_name, k.referenced_table_schema, k.referenced_table_name,
			k.referenced_column_name, COALESCE(r.delete_rule, 'CASCADE'), COALESCE(r.update_rule, 'CASCADE'), 0
		FROM information_schema.key_column_usage k LEFT JOIN (
			SELECT DISTINCT constraint_schema, table_name, constraint_name, delete_rule, update_rule
			FROM information_schema.referential_constraints WHERE constraint_schema IN ({databases})
		) r ON r.constraint_schema = k.table_schema
			AND r.table_name = k.table_name AND r.constraint_name = k.constraint_name
		WHERE k.table_schema IN ({databases}) AND k.referenced_table_name IS NOT NULL ORDER BY k.ordinal_position`,
	session: []string{
		`SHOW SESSION VARIABLES WHERE Variable_name IN ('` + strings.Join(mysqlSettings, "', '") + `')
			OR Variable_name IN ('read_only', 'innodb_read_only') AND Value <> 'OFF'
			OR Variable_name IN ('tx_isolation', 'transaction_isolation') AND Value = 'READ-UNCOMMITTED'`,
		`SELECT 'database', database(), current_user(), ` + mysqlTimes +
			` /*!80000 , current_role() */ /*M!100005 , current_role() */`,
	},
	running: `SELECT time FROM information_schema.processlist
		WHERE command IN ('Query', 'Execute', 'Killed')
			AND user = substring_index(user(), '@', 1) AND id <> connection_id()`,
	settings: append(strings.Fields("character charset names role timestamp "+
		"tx_isolation transaction_isolation uncommitted use"), mysqlSettings...),
}

// mysqlText returns a text as SQL that means the same under any sql_mode.
func mysqlText(text string) string {
	if strings.ContainsAny(text, `'\`) {
		return "_utf8mb4 x'" + hex.EncodeToString([]byte(text)) + "'"
	}
	return "'" + text + "'"
}

// readServer adds what is asked only of MySQL: the server's other databases, whether it is a replica, and the
// role's grants. A role may be refused all but the first query, so only that one's error counts.
func (s *Schema) readServer(ctx context.Context, conn gorm.ConnPool, current string) error {
	rows, err := Query(ctx, conn, "SELECT schema_name FROM information_schema.schemata")
	if err != nil {
		return err
	}
	system := []string{"information_schema", "mysql", "performance_schema", "sys"}
	s.otherDatabases = slices.DeleteFunc(slices.Concat(rows...), func(name string) bool {
		return slices.Contains(s.databases, name) || slices.Contains(system, name)
	})

	sources, _ := Query(ctx, conn, "SHOW GLOBAL STATUS "+
		"WHERE Variable_name IN ('Slave_running', 'Slaves_running') AND Value NOT IN ('OFF', '0')")
	channels, _ := Query(ctx, conn, "SHOW REPLICA STATUS")
	s.Replica = len(sources)+len(channels) > 0

	if lines, err := Query(ctx, conn, "SHOW GRANTS"); err == nil { // it fails where there are no grants to check
		s.noteGrants(parseGrants(slices.Concat(lines...)), current)
	}
	return ctx.Err()
}
