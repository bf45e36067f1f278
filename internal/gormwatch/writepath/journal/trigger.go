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

// trigger is one that exists, or is to be created.
//
// The name of one of ours ends with a checksum of its definition. So names alone
// tell whether a table has the triggers that its present columns call for.
type trigger struct {
	schema, table, name string
	// definition is the SQL after the name. Of a trigger that exists it is "",
	// unless the database may have rewritten it or has disabled it.
	definition string
}

var notInNames = regexp.MustCompile(`\W`)

func newTrigger(schema, table, event, definition string) trigger {
	name := fmt.Sprintf("%s%.32s_%s_%s", prefix, notInNames.ReplaceAllString(table, "_"), event, checksum(definition))
	return trigger{schema, table, strings.ToLower(name), definition}
}

func checksum(text string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(text))) }

func (t trigger) ours() bool { return strings.HasPrefix(t.name, prefix) }

// intact reports whether one of ours is as it was created.
func (t trigger) intact() bool {
	return t.definition == "" || strings.HasSuffix(t.name, checksum(t.definition))
}

// tableIn returns the name of its table as SQL.
func (t trigger) tableIn(s site) string { return s.dialect.Quote(t.schema, t.table) }

// listTriggers returns every trigger that this connection can see.
func listTriggers(ctx context.Context, conn gorm.ConnPool, s site) (all []trigger, err error) {
	rows, err := dbschema.Query(ctx, conn, s.listTriggers)
	for _, row := range rows {
		all = append(all, trigger{row[0], row[1], row[2], strings.TrimPrefix(row[3], "CREATE TRIGGER "+s.dialect.Quote(row[2])+" ")})
	}
	return all, err
}

// A change is one of the three that fire triggers, and the row images that it has.
type change struct {
	kind   kind
	images []string
}

var changes = []change{{inserted, []string{"new"}}, {updated, []string{"old", "new"}}, {deleted, []string{"old"}}}

func (c change) event() string { return strings.ToUpper(string(c.kind)) }

// dataParts returns the expressions that, joined, are a row's data. Encode gives a value in hexadecimal.
func dataParts(columns, images []string, encode func(image, column string) string) []string {
	parts, separator := []string{"''"}, ""
	for _, column := range columns {
		for _, image := range images {
			parts, separator = append(parts, literal(separator+column+"="), encode(image, column)), ","
		}
	}
	return parts
}
