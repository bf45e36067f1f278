package writepath

import (
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// runOrKeep runs the statement's read-backs now, or keeps them for the commit where the database requires that.
func (s *Statement) runOrKeep(readBacks []*rowdiff.ReadBack) {
	if !s.database.Rows.ReadsBackAtCommit() {
		s.changes.readBack(s.diffTx(), readBacks)
		return
	}
	if len(readBacks) == 0 { // always so if the transaction is not tracked
		return
	}
	kept := s.tracked.readBackAtCommit(readBacks)
	if !kept {
		s.changes.widen(readBacks)
	}
}

// conclude makes sure that the change set's intent is prepared and finished, in the way that suits how the
// statement commits.
func (s *Statement) conclude(tookEffect bool) {
	c := s.changes
	switch {
	case s.ownTx != nil:
		s.endOwnTransaction(tookEffect)
	case s.tracked != nil && !s.tracked.nonAtomic:
		// The usual case: transaction.Commit will do both.
	case s.tracked == nil && s.tx != nil:
		// The plugin will not see the commit, so the intent opens now, and stays open until a probe finds the
		// transaction ended.
		c.prepare(invalidate.Untracked)
		if tookEffect && s.canBeFollowed() && c.matters() {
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
		// Either the statement has taken effect ahead of its transaction's commit, or it is a lone statement whose
		// table was not cached when it began, and may be by now.
		if s.tracked != nil {
			c = c.copy() // the commit publishes the original set again
		}
		c.prepare(invalidate.Tracked)
		c.finishAfter(s.db.Error, s.sentAt)
	}
}

// endOwnTransaction commits or rolls back the transaction that the plugin began for this statement.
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
	default: // beginForJournal began it, and the change set is the statement's and not the transaction's
		_ = s.db.AddError(s.changes.around(tx, s.tx))
	}
}
