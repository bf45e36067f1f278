package journal

import (
	"context"
	"database/sql"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// The plugin knows a statement's rows, and the columns that it assigns, and reports them
// before the write returns. If the triggers journaled them too, each would be invalidated
// a second time, and more widely. So the plugin mutes the triggers of the tables that it
// follows, for one statement at a time.

// CanMute takes the tables that a statement and its cascade write, and returns those whose
// triggers may be muted. The statement must set off nothing else that could write to them.
func (j *Journal) CanMute(tables []string) (mutable []string) {
	s := j.state.Load()
	if s.altered != j.altered.Load() {
		return nil
	}
	for _, table := range tables {
		if s.watched[table] && isPlain(table) {
			mutable = append(mutable, table)
		}
	}
	return mutable
}

// Mute silences the triggers of some tables in a transaction, until Unmute. An error is
// one that the statement would have met, such as a lock timeout.
func (j *Journal) Mute(ctx context.Context, tx gorm.ConnPool, tables []string) (muted bool, err error) {
	_, err = tx.ExecContext(ctx, engines[j.dialect].mute(tables))
	if err != nil && j.dialect == sqlscan.SQLite && !dbschema.IsBusy(err) {
		return false, nil // the journal has just been removed, or the statement will fail too
	}
	return err == nil, err
}

// Unmute undoes Mute. last is true if the transaction will run no other write. After an error the transaction must
// not commit, or the triggers would stay muted for every writer.
func (j *Journal) Unmute(tx gorm.ConnPool, last bool) error {
	if last && j.dialect == sqlscan.Postgres {
		return nil
	}
	_, err := tx.ExecContext(context.Background(), engines[j.dialect].unmute)
	if j.dialect != sqlscan.SQLite || errors.Is(err, sql.ErrTxDone) {
		return nil // the muting ends by itself
	}
	return err
}
