package writepath

import (
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// End runs when the callback has returned, and so after the SQL if that was sent.
func (s *Statement) End(panicked bool) {
	if s.tracked != nil {
		defer s.tracked.writing.Unlock()
	}
	if s.configured != nil {
		s.configured()
	}
	s.unmute()
	if s.unread {
		s.compareSession()
	}
	if s.changes != nil {
		s.conclude(s.after(panicked))
	}
	s.noteEnd()
	if s.write.Alters {
		s.schemaChanged(s.write)
	}
}

// after adds the rows of a statement that was followed to the change set, and
// reports whether the statement took effect.
func (s *Statement) after(panicked bool) (tookEffect bool) {
	failed := s.db.Error != nil && !errors.Is(s.db.Error, gorm.ErrRecordNotFound) // First says that of a write
	// A statement that fails changes nothing, if its table has transactions. But scanning its rows can fail after it has run.
	ran := !failed || s.db.RowsAffected > 0 || s.immediate
	switch {
	case s.diff == nil || !ran:
	case panicked || failed:
		s.changes.recordTables(s.tables, false)
	default:
		set, readBacks := s.diff.After(rowdiff.Outcome{RowsAffected: s.db.RowsAffected, Result: s.result})
		s.changes.record(set)
		if !s.database.Rows.ReadsBackAtCommit() {
			s.changes.readBack(s.diffTx(), readBacks)
		} else if len(readBacks) > 0 && !s.tracked.readBackAtCommit(readBacks) { // there are none unless it is tracked
			s.changes.widen(readBacks)
		}
	}
	if s.afterwards != nil && ran {
		s.afterwards()
	}
	return ran && !panicked
}

// conclude sees to it that the change set is prepared and finished.
func (s *Statement) conclude(tookEffect bool) {
	c := s.changes
	switch {
	case s.ownTx != nil:
		s.endOwnTransaction(tookEffect)
	case s.tracked != nil && !s.tracked.ended:
		// The usual case: transaction.Commit will do both.
	case s.tracked == nil && s.tx != nil:
		// The transaction will commit out of sight, so the intents are placed now.
		c.prepare(invalidate.Untracked)
		if tookEffect && s.canBeFollowed() && c.matter() {
			_ = s.db.AddError(c.journal(s.tx))
		}
		c.finishWhen(transactionEnded(s.tx), commitDelay)
	case s.closed != nil && s.tx == nil:
		// A lone statement that commits when the program closes its rows.
		c.prepare(invalidate.Untracked)
		c.finishWhen(s.closed, 0)
	case s.prepared:
		// A lone statement that has committed.
		c.finishAfter(s.db.Error, s.sentAt)
	default:
		// It has taken effect within its transaction, or the table was not cached
		// when the statement began, and may be by now.
		if s.tracked != nil {
			c = c.copy() // the commit reports them again
		}
		c.prepare(invalidate.Tracked)
		c.finishAfter(s.db.Error, s.sentAt)
	}
}

func (s *Statement) endOwnTransaction(commit bool) {
	tx, _ := s.ownTx.(gorm.TxCommitter)
	switch {
	case !commit:
		_ = tx.Rollback() // the statement's error is the one to report
		if s.prepared {
			s.changes.finish()
		}
	case s.tracked != nil:
		_ = s.db.AddError(tx.Commit())
	default: // it was begun for the journal
		_ = s.db.AddError(s.changes.around(tx, s.tx))
	}
}
