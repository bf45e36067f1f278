package dbschema

import (
	"context"
	"database/sql"
	"errors"
	"os"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/keytext"
)

// identityQueries each return one column of facts that tell a database from others. They are
// separate queries because a server that only speaks the dialect may not know all of them.
var identityQueries = map[sqlscan.Dialect][]string{
	sqlscan.SQLite: {"SELECT file FROM pragma_database_list WHERE name = 'main'"},
	sqlscan.Postgres: {
		"SELECT current_database()::text",
		"SELECT system_identifier::text FROM pg_control_system()",
		// A physical copy differs only in its address. If that is a loopback one, its start time stands in.
		`SELECT concat_ws(' ', current_setting('port'),
			CASE WHEN NOT inet_server_addr() << '127.0.0.0/8' AND inet_server_addr() <> '::1'
			THEN host(inet_server_addr()) ELSE extract(epoch FROM pg_postmaster_start_time())::text END)`,
	},
	sqlscan.MySQL: {
		"SELECT concat_ws(' ', database(), @@hostname, @@port)",
		"SELECT @@server_uuid", // MySQL
		"SELECT @@server_uid",  // MariaDB
	},
}

// Identity returns a text that is the same for all who reach one database, whose dialect is known.
//
// It asks the server, since a connection string would not do: "db:5432/shop" can mean one
// server in staging and another in production.
func Identity(ctx context.Context, pool gorm.ConnPool, dialect sqlscan.Dialect) (string, error) {
	queries := identityQueries[dialect]
	var facts string
	for i, query := range queries {
		var fact sql.NullString
		err := pool.QueryRowContext(ctx, query).Scan(&fact)
		if err != nil && (i == 0 || errors.Is(err, ctx.Err())) {
			return "", err
		}
		facts += fact.String + "\n"
	}
	if dialect == sqlscan.SQLite {
		if facts == "\n" { // the database is in memory, so nobody else reaches it
			return keytext.Random(), nil
		}
		host, _ := os.Hostname() // after an error, the path alone is the identity
		facts += host
	}
	return keytext.Digest(facts), nil
}
