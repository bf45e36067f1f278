package journal

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

var mysql = engine{
	locate: `SELECT '', count(*), 0, 0 FROM information_schema.tables ` +
		`WHERE table_schema = DATABASE() AND table_name = '` + tableName + `'`,
	listTriggers: `SELECT '', event_object_table, trigger_name, '' FROM information_schema.triggers
		WHERE trigger_schema = DATABASE() AND event_object_schema = DATABASE()`,
	lock:   []string{"DO GET_LOCK('" + tableName + "', 600)"},
	unlock: "DO RELEASE_LOCK('" + tableName + "')",
	// AUTO_INCREMENT can take a lock that lasts as long as the statement, and so could deadlock two writers.
	nextID: "UUID_SHORT() & 0x7FFFFFFFFFFFFFFF",
	createTable: func(s site) []string {
		// The default serves the pruning statement in docs/databases.md.
		return []string{"CREATE TABLE IF NOT EXISTS " + s.table() +
			" (id bigint NOT NULL DEFAULT 1 PRIMARY KEY, format smallint NOT NULL, kind varchar(16) NOT NULL, " +
			"table_name varchar(255) NOT NULL, data longtext NOT NULL) ENGINE = InnoDB CHARACTER SET utf8mb4"}
	},
	dropTable:   func(s site) []string { return []string{"DROP TABLE IF EXISTS " + s.table()} },
	triggersFor: mysqlTriggers,
	dropTrigger: func(t trigger) string { return "DROP TRIGGER IF EXISTS " + sqlscan.MySQL.Quote(t.name) },
	// A variable outlives the transaction, which a cancelled context ends before unmute can be
	// sent. So the muting counts only for statements that begin within the next 100 ms.
	mute: func(tables []string) string {
		return "SET @ginshield_muted = " + literal(strings.Join(tables, ",")) +
			", @ginshield_until = UTC_TIMESTAMP(6) + INTERVAL 100000 MICROSECOND"
	},
	unmute: "SET @ginshield_muted = ''",
}

// mysqlColumnsSQL gives each column of a table, its type, and whether it is in an index, as the columns of every
// foreign key are.
const mysqlColumnsSQL = `SELECT c.column_name, c.data_type,
		c.column_name IN (SELECT column_name FROM information_schema.statistics ` +
	`WHERE table_schema = DATABASE() AND table_name = ?)
	FROM information_schema.columns c WHERE c.table_schema = DATABASE() AND c.table_name = ?
		AND EXISTS (SELECT 1 FROM information_schema.tables ` +
	`WHERE table_schema = DATABASE() AND table_name = ? AND table_type <> 'VIEW')
	ORDER BY c.ordinal_position`

var (
	mysqlText  = regexp.MustCompile(`^(tiny|small|medium|big)?int$|char$|text$|^enum$|^uuid$`)
	mysqlBytes = regexp.MustCompile(`binary$|blob$`)
)

// mysqlTriggers returns the triggers for a table, and for every table from which a cascade can reach it. A cascade
// fires no trigger on MySQL, so the reader follows the foreign keys from the parent's rows.
func mysqlTriggers(ctx context.Context, conn gorm.ConnPool, s site, table string) (triggers []trigger, err error) {
	keys, err := dbschema.ReadMySQLKeys(ctx, conn)
	for tables, i := []string{table}, 0; err == nil && i < len(tables); i++ {
		var own []trigger
		own, err = mysqlTriggersOn(ctx, conn, s, tables[i])
		triggers = append(triggers, own...)
		if len(triggers) == 0 {
			break
		}
		for _, parent := range keys.CascadingInto(sqlscan.TableName(tables[i])) {
			if !slices.Contains(tables, parent) {
				tables = append(tables, parent)
			}
		}
	}
	return triggers, err
}

func mysqlTriggersOn(ctx context.Context, conn gorm.ConnPool, s site, table string) (triggers []trigger, err error) {
	columns, err := dbschema.Query(ctx, conn, mysqlColumnsSQL, table, table, table)
	if err != nil || len(columns) == 0 {
		return nil, err
	}
	var recorded []string
	types := map[string]string{}
	for _, row := range columns {
		types[row[0]] = row[1]
		if row[2] == "1" && isPlain(row[0]) && (mysqlText.MatchString(row[1]) || mysqlBytes.MatchString(row[1])) {
			recorded = append(recorded, row[0])
		}
	}
	encode := func(image, column string) string {
		value := image + "." + s.dialect.Quote(column)
		if mysqlText.MatchString(types[column]) {
			value = "CONVERT(" + value + " USING utf8mb4)"
		}
		return fmt.Sprintf("IFNULL(HEX(LEFT(%s, %d)), '')", value, maxValue)
	}
	name := strings.ToLower(table)
	for _, c := range changes {
		data := "CONCAT(" + strings.Join(dataParts(recorded, c.images, encode), ", ") + ")"
		insertWidened := s.insertRow(s.nextID, row{kind: c.kind}.widened().kind, name, "''")
		insertKeys := s.insertRow(s.nextID, c.kind, name, data)
		definition := fmt.Sprintf(mysqlTriggerSQL,
			c.event(), s.dialect.Quote(table), insertWidened, literal(name), insertKeys)
		triggers = append(triggers, newTrigger("", table, string(c.kind), definition))
	}
	return triggers, nil
}

// mysqlTriggerSQL lets the write go on if the journal is gone (1146) or may not be written
// (1142). If a column is gone (1054), or no longer holds text (1300, 1977, 3854), it
// journals the whole table.
const mysqlTriggerSQL = `AFTER %s ON %s FOR EACH ROW BEGIN
  DECLARE EXIT HANDLER FOR 1142, 1146 BEGIN END;
  BEGIN
    DECLARE EXIT HANDLER FOR 1054, 1300, 1977, 3854 %s;
    IF (FIND_IN_SET(CAST(%s AS BINARY), CAST(@ginshield_muted AS BINARY)) ` +
	`AND UTC_TIMESTAMP(6) < @ginshield_until) IS NOT TRUE THEN
      %s;
    END IF;
  END;
END`
