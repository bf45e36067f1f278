package rowdiff

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// The questions that only MySQL and MariaDB need asked. None reads a table's
// rows, so none takes a row lock or fixes the transaction's snapshot.

type mysqlSettings struct {
	mariaDB      bool
	serializable bool // by default
}

// mysqlSettings asks once. If that fails, it assumes what allows least.
func (tx Tx) mysqlSettings() mysqlSettings {
	if known := tx.mysql.Load(); known != nil {
		return *known
	}
	rows, ok := tx.try("SHOW VARIABLES WHERE Variable_name IN ('version', 'tx_isolation', 'transaction_isolation')")
	if !ok {
		return mysqlSettings{serializable: true}
	}
	var s mysqlSettings
	for _, row := range rows {
		value := colkey.TextOf(row[1])
		s.mariaDB, s.serializable = s.mariaDB || strings.Contains(value, "MariaDB"), s.serializable || value == "SERIALIZABLE"
	}
	tx.mysql.Store(&s)
	return s
}

// mysqlRefusedText recognises the errors for an unknown column or index, syntax
// and missing rights. They come before anything runs, and leave the transaction open.
func mysqlRefusedText(err error) bool {
	return slices.ContainsFunc([]string{"Error 1054", "Error 1064", "Error 1142", "Error 1143", "Error 1176"}, func(code string) bool {
		return strings.Contains(err.Error(), code)
	})
}

// idStep returns the distance between the ids of one INSERT.
func (tx Tx) idStep() (int64, bool) {
	rows, ok := tx.try("SELECT @@auto_increment_increment")
	if !ok {
		return 0, false
	}
	step, err := strconv.ParseInt(colkey.TextOf(rows[0][0]), 10, 64)
	return step, err == nil
}

type uniqueIndex struct {
	name    string
	columns []string
	// partial is true if it also holds a prefix or an expression, which are left out of columns.
	partial bool
}

// uniqueIndexes returns a table's, or nothing if they are not known.
func (tx Tx) uniqueIndexes(plain *sqlscan.Plain) []uniqueIndex {
	const keyName, columnName, subPart = 2, 4, 7
	rows, _ := tx.try("SHOW INDEX FROM " + plain.TableSQL + " WHERE Non_unique = 0")
	byName := map[string]uniqueIndex{}
	for _, row := range rows {
		name := colkey.TextOf(row[keyName])
		index := byName[name]
		index.name = name
		if row[columnName] == nil || row[subPart] != nil {
			index.partial = true
		} else {
			index.columns = append(index.columns, strings.ToLower(colkey.TextOf(row[columnName])))
		}
		byName[name] = index
	}
	return slices.Collect(maps.Values(byName))
}
