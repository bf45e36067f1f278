package cacheaside

import (
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// SQLTx returns the *sql.Tx under a GORM transaction, for a library that needs one, such as a job queue. Use
// it in place of tx.Statement.ConnPool.(*sql.Tx), which fails because the cache wraps the transaction. It
// works without a cache too.
//
// The cache does not see the SQL that is sent through the *sql.Tx. If that SQL writes to tables that may be
// cached, list them in writes, each as a model or a name: all their entries are invalidated at the commit.
// Commit and roll back through GORM, and not through the *sql.Tx.
func SQLTx(tx *gorm.DB, writes ...any) (*sql.Tx, error) {
	names, err := tableNames(tx, writes)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: SQLTx: %w", err)
	}
	for i, name := range names {
		names[i] = sqlscan.TableName(name)
	}
	sqlTx, err := gormwatch.SQLTx(tx, names)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: SQLTx: %w", err)
	}
	return sqlTx, nil
}
