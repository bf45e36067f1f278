package readset

import (
	"errors"
	"testing"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// meetingAll is a Tracker whose writers meet every need at once.
type meetingAll struct{ depend.Tracker }

func (meetingAll) Position() (p depend.Position) { return p }

func (meetingAll) Require(needs []depend.Need) (stamps []depend.Stamp) {
	for range needs {
		stamps = append(stamps, 1)
	}
	return stamps
}

func TestLoadIsCachedOnlyIfItsSchemaCouldBeRead(t *testing.T) {
	for _, failure := range []error{nil, errors.New("the connection is lost")} {
		r := new(Query).Begin(meetingAll{}, nil)
		_, err := r.Select(Select{SQL: "SELECT count(*) FROM posts", Dialect: sqlscan.Postgres, Describe: func(sqlscan.Table) (*dbschema.Table, error) {
			return tables["posts"], failure
		}})
		setOf, endErr := r.End()
		if cached := setOf != nil; cached != (failure == nil) || err != nil || endErr != nil {
			t.Errorf("after %v: cached is %v, with the errors %v and %v", failure, cached, err, endErr)
		}
	}
}
