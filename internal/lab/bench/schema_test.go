package bench

import (
	"fmt"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// BenchmarkSchemaCheck times what an instance asks each second, and what it reads after a change.
func BenchmarkSchemaCheck(b *testing.B) {
	onEachDatabase(b, func(b *testing.B, database cachetest.Database) {
		db, ctx := testutil.Connect(b, database(b)(), gorm.Config{}), b.Context()
		dialect, conn := sqlscan.Dialect(db.Name()), must(must(db.DB()).Conn(ctx))
		defer conn.Close()
		request := dbschema.Request{
			Dialect:   dialect,
			Databases: []string{must(dbschema.ReadSession(ctx, conn, dialect)).Database},
			Uniform:   true,
		}
		created := 0
		for _, tables := range []int{20, 500} {
			for ; created < tables; created++ {
				must(0, db.Table(fmt.Sprint("t", created)).AutoMigrate(&wideRow{}))
			}
			var checks, reads []time.Duration
			for range 21 {
				checks = append(checks, timed(func() {
					must(dbschema.ReadSession(ctx, conn, dialect))
					_, _, err := dbschema.Stamp(ctx, conn, dialect)
					must(0, err)
				}))
				reads = append(reads, timed(func() { must(dbschema.Read(ctx, conn, request)) }))
			}
			fmt.Printf("%s, %d tables: a check takes %v, and reading the schema %v\n",
				b.Name(), tables, median(checks), median(reads))
		}
	})
}

type wideRow struct {
	ID, A, B, C, D int64
	E, F, G        string
	H, I           time.Time
}
