package journal

import (
	"context"
	"fmt"
	"hash/crc32"
	"regexp"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
)

// trigger is a database trigger that exists, or is to be created.
//
// The name of each of our triggers ends with a checksum of its definition. So names alone tell whether a table has
// the triggers that its present columns call for.
type trigger struct {
	schema, table, name string
	// definition is the SQL after the name. For a trigger that exists it is "", except on SQLite, which may have
	// rewritten it, and on PostgreSQL, where it is "disabled" for a trigger that does not fire.
	definition string
}

var notInNames = regexp.MustCompile(`\W`)

func newTrigger(schema, table, event, definition string) trigger {
	name := fmt.Sprintf("%s%.32s_%s_%s", prefix, notInNames.ReplaceAllString(table, "_"), event, checksum(definition))
	return trigger{schema: schema, table: table, name: strings.ToLower(name), definition: definition}
}

func checksum(text string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(text))) }

func (t trigger) ours() bool { return strings.HasPrefix(t.name, prefix) }

// intact reports whether one of our triggers is still as it was created.
func (t trigger) intact() bool {
	return t.definition == "" || strings.HasSuffix(t.name, checksum(t.definition))
}

// tableIn returns the name of its table as SQL.
func (t trigger) tableIn(s site) string { return s.dialect.Quote(t.schema, t.table) }

// listTriggers returns every trigger that this connection can see.
func listTriggers(ctx context.Context, conn gorm.ConnPool, s site) (all []trigger, err error) {
	rows, err := dbschema.Query(ctx, conn, s.listTriggers)
	for _, row := range rows {
		definition := strings.TrimPrefix(row[3], "CREATE TRIGGER "+s.dialect.Quote(row[2])+" ")
		all = append(all, trigger{schema: row[0], table: row[1], name: row[2], definition: definition})
	}
	return all, err
}

// A change is an insert, an update or a delete, with the row images (old and new) that its trigger can read.
type change struct {
	kind   kind
	images []string
}

var changes = []change{{inserted, []string{"new"}}, {updated, []string{"old", "new"}}, {deleted, []string{"old"}}}

func (c change) event() string { return strings.ToUpper(string(c.kind)) }

// dataParts returns the SQL expressions that, concatenated, make a row's data. encode returns the expression for
// one value in hexadecimal.
func dataParts(columns, images []string, encode func(image, column string) string) []string {
	parts := []string{"''"}
	separator := ""
	for _, column := range columns {
		for _, image := range images {
			parts = append(parts, literal(separator+column+"="), encode(image, column))
			separator = ","
		}
	}
	return parts
}
