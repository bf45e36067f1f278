package journal_test

import (
	"testing"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/journaltest"
)

func TestSuiteOnSQLite(t *testing.T) {
	t.Parallel()
	journaltest.Run(t, testutil.SQLite)
}
