package cacheaside

import (
	"database/sql"
	"fmt"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// SQLTx returns the *sql.Tx under a GORM transaction, for a library that needs one, such as a job
// queue. It takes the place of tx.Statement.ConnPool.(*sql.Tx), and works without a cache too.
//
// The cache does not see the SQL that is sent through the result. If that writes tables which may
// be cached, list them, each as a model or a name: they are invalidated whole at the commit.
// Commit and roll back through GORM, and not through the result.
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
