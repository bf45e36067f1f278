package journal

import (
	"context"
	"fmt"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// migrate runs a plan. One that finds nothing to do takes no lock and needs no rights,
// so every instance can call it at start-up. Otherwise they do so one after the other.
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
			defer conn.ExecContext(context.WithoutCancel(ctx), e.unlock) //nolint:errcheck // it ends with its connection too
		}
		statements, err := p.on(ctx, conn, dialect)
		if err != nil {
			return err
		}
		if err := run(ctx, conn, statements); err != nil {
			return fmt.Errorf("%w (if this role lacks a right, another can run what cacheaside.JournalSQL returns)", err)
		}
		return nil
	})
}

func statementsOf(db *gorm.DB, p plan) (statements []string, err error) {
	err = inTransaction(db, func(ctx context.Context, conn gorm.ConnPool) error {
		statements, err = p.on(ctx, conn, sqlscan.Dialect(db.Name()))
		return err
	})
	return statements, err
}

func (p plan) on(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect) ([]string, error) {
	s, err := locate(ctx, conn, dialect)
	if err != nil {
		return nil, err
	}
	return p(ctx, conn, s)
}

// inTransaction gives work one connection, past GORM's callbacks and its prepared statements.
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
