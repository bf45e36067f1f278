package dbschema

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Session is all of a connection's state that can change the answer to a query: its role, its
// search path, its time zone and other settings, and the way in which its driver reads times.
type Session struct {
	// Digest is equal for connections that get the same answers.
	Digest string
	// Unfit is true if the connection's answers must not be shared: it reads uncommitted rows, has autocommit off,
	// or has a temporary table that hides a real one.
	Unfit bool
	// Replica is true if the server takes no writes, and so may lag behind the primary.
	Replica bool
	// InMemory is true for SQLite without a file, where another connection may be to another database.
	InMemory bool
	// Database is the connection's default database, on MySQL.
	Database string
}

// ReadSession queries the Session of one connection.
func ReadSession(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect) (s Session, err error) {
	var facts []string
	for _, query := range engines[dialect].session {
		rows, err := Query(ctx, conn, query)
		if err != nil {
			return s, err
		}
		for _, row := range rows {
			switch name, value := row[0], row[1]; {
			case name == "replica", strings.HasSuffix(name, "read_only"):
				s.Replica = true
			case name == "unfit", value == "READ-UNCOMMITTED", name == "autocommit" && value == "OFF":
				s.Unfit = true
			case name == "in memory":
				s.InMemory = value == "1"
			case name == "database":
				s.Database = value
				fallthrough
			default:
				facts = append(facts, strings.Join(row, " "))
			}
		}
	}
	s.Digest = digest(facts)
	return s, nil
}

// ChangesSession reports whether some of a statement's sqlscan.Control.Settings may be part of a Session.
func ChangesSession(dialect sqlscan.Dialect, settings []string) bool {
	return dialect.IsKnown() && slices.ContainsFunc(settings, func(name string) bool {
		return name == sqlscan.AnySetting || slices.Contains(engines[dialect].settings, name)
	})
}

// StillRunning reports whether the server is running a statement of this role's whose age is between least and
// most.
func StillRunning(
	ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect, least, most time.Duration,
) (bool, error) {
	if !dialect.IsKnown() {
		return false, errors.ErrUnsupported
	}
	const slack = 2 // seconds; MySQL counts whole ones
	rows, err := Query(ctx, conn, engines[dialect].running)
	return slices.ContainsFunc(rows, func(row []string) bool {
		age, _ := strconv.ParseFloat(row[0], 64) // 0 for NULL
		return age >= least.Seconds()-slack && age <= most.Seconds()+slack
	}), err
}
