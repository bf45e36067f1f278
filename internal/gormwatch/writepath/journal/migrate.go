package journal

import (
	"context"
	"fmt"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// migrate runs a plan. A plan that finds nothing to do takes no lock and needs no rights, so every instance can
// call migrate at start-up. Otherwise the instances run it one after the other, under the engine's lock.
func migrate(db *gorm.DB, p plan) error {
	statements, err := statementsOf(db, p)
	if err != nil || len(statements) == 0 {
		return err
	}
	dialect := sqlscan.Dialect(db.Name())
	return inTransaction(db, func(ctx context.Context, conn gorm.ConnPool) error {
		e := engines[dialect]
		if err := run(ctx, conn, e.lock); err != nil {
			return err
		}
		if e.unlock != "" {
			uncancelled := context.WithoutCancel(ctx)
			defer conn.ExecContext(uncancelled, e.unlock) //nolint:errcheck // the lock also ends with its connection
		}
		statements, err := p.on(ctx, conn, dialect)
		if err != nil {
			return err
		}
		if err := run(ctx, conn, statements); err != nil {
			return fmt.Errorf("%w (if this role lacks a right, another can run what cacheaside.JournalSQL returns)",
				err)
		}
		return nil
	})
}

// statementsOf returns the statements of a plan without running them.
func statementsOf(db *gorm.DB, p plan) (statements []string, err error) {
	err = inTransaction(db, func(ctx context.Context, conn gorm.ConnPool) error {
		statements, err = p.on(ctx, conn, sqlscan.Dialect(db.Name()))
		return err
	})
	return statements, err
}

// on locates the journal through conn, and returns the plan's statements for that site.
func (p plan) on(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect) ([]string, error) {
	s, err := locate(ctx, conn, dialect)
	if err != nil {
		return nil, err
	}
	return p(ctx, conn, s)
}

// inTransaction calls work with a transaction's connection, which bypasses GORM's callbacks and its prepared
// statements.
func inTransaction(db *gorm.DB, work func(context.Context, gorm.ConnPool) error) error {
	return db.Transaction(func(tx *gorm.DB) error {
		conn := tx.Statement.ConnPool
		if prepared, ok := conn.(*gorm.PreparedStmtTX); ok {
			conn = prepared.Tx
		}
		return work(tx.Statement.Context, conn)
	})
}

func run(ctx context.Context, conn gorm.ConnPool, statements []string) error {
	for _, statement := range statements {
		if _, err := conn.ExecContext(ctx, statement); err != nil {
			start, _, _ := strings.Cut(statement, "(")
			return fmt.Errorf("%.100s ...: %w", strings.TrimSpace(start), err)
		}
	}
	return nil
}
