package rowdiff

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// This file has the queries that only MySQL and MariaDB need. None reads a table's rows, so none takes a row lock
// or fixes the transaction's snapshot.

type mysqlSettings struct {
	mariaDB      bool
	serializable bool // the default isolation level is SERIALIZABLE
}

// mysqlSettings returns the server's settings, which it reads once for each Database. If that fails, it returns the
// settings that allow the least, and tries again at the next call.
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
		s.mariaDB = s.mariaDB || strings.Contains(value, "MariaDB")
		s.serializable = s.serializable || value == "SERIALIZABLE"
	}
	tx.mysql.Store(&s)
	return s
}

// mysqlRefusedText reports whether MySQL has refused a statement's text: for an unknown column or index, its
// syntax, or missing rights. Those errors come before anything runs, and leave the transaction open.
func mysqlRefusedText(err error) bool {
	codes := []string{"Error 1054", "Error 1064", "Error 1142", "Error 1143", "Error 1176"}
	return slices.ContainsFunc(codes, func(code string) bool { return strings.Contains(err.Error(), code) })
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
	// partial is true if the index also has a column's prefix or an expression. Those are left out of columns.
	partial bool
}

// uniqueIndexes returns the unique indexes of the statement's table, or nil if they cannot be read.
func (tx Tx) uniqueIndexes(plain *sqlscan.Plain) []uniqueIndex {
	const keyName, columnName, subPart = 2, 4, 7 // places in a row of SHOW INDEX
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
