package journal

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	// maxReported bounds the ids that wait to be deleted. The rows past it are read and reported again.
	maxReported = 2_000_000
	// One statement deletes up to deleteRows rows, and one step keeps deleting for up to deleteFor.
	deleteRows = 500
	deleteFor  = 200 * time.Millisecond
	// maxGaps bounds the ranges of ids in which a step looks for late commits.
	maxGaps = 200

	// On SQLite any write can make another program's transaction fail; see Begin. So rows are deleted only when
	// none has come for quietFor, when overdueRows are waiting, or when the oldest is overdueAfter old.
	quietFor     = time.Second
	overdueRows  = 20_000
	overdueAfter = time.Minute
)

// reported is the rows that have been reported, and are still to be deleted.
type reported struct {
	ids         []int64   // sorted
	first, last time.Time // when the first and the last of them were read
}

func (p *reported) add(page []row) {
	p.last = time.Now()
	if len(p.ids) == 0 {
		p.first = p.last
	}
	for _, r := range page[:min(len(page), maxReported-len(p.ids))] {
		p.ids = append(p.ids, r.id)
	}
	if len(page) > 0 && !slices.IsSorted(p.ids) {
		slices.Sort(p.ids)
	}
}

// gaps returns an SQL condition for the ids below and between the reported ones, where rows may have committed
// since. If there are too many gaps it takes the latest. The others are read once the rows before them have been
// deleted.
func (p *reported) gaps() string {
	var ranges []string
	add := func(below, above int64) { ranges = append(ranges, fmt.Sprintf("id > %d AND id < %d", below, above)) }
	add(0, p.ids[0])
	for i := len(p.ids) - 1; i > 0 && len(ranges) < maxGaps; i-- {
		if p.ids[i] > p.ids[i-1]+1 {
			add(p.ids[i-1], p.ids[i])
		}
	}
	return strings.Join(ranges, " OR ")
}

// deleteReported deletes the rows that have been reported. It deletes by id, and so only rows that the reader has
// seen committed. It takes no lock that a writer could want, nor waits for one that a writer holds.
func (r *reader) deleteReported(ctx context.Context, s *state) (err error) {
	p := &r.reported
	var wait time.Duration
	if len(p.ids) >= overdueRows || time.Since(p.first) >= overdueAfter {
		wait = lockWait
	} else if s.dialect == sqlscan.SQLite && time.Since(p.last) < quietFor {
		return nil
	}
	began := time.Now()
	for len(p.ids) > 0 && time.Since(began) < deleteFor {
		some := p.ids[:min(len(p.ids), deleteRows)]
		ran := r.writeGate.between(wait, func() { err = r.deleteRows(ctx, s, some) })
		if !ran || err != nil {
			break
		}
		p.ids = p.ids[len(some):]
	}
	if len(p.ids) == 0 {
		p.ids = nil
	}
	if s.dialect == sqlscan.SQLite && dbschema.IsBusy(err) {
		return nil
	}
	return err
}

func (r *reader) deleteRows(ctx context.Context, s *state, ids []int64) error {
	list := mapped(ids, func(id int64) string { return strconv.FormatInt(id, 10) })
	statement := "DELETE FROM " + s.table() + " WHERE id IN (" + strings.Join(list, ",") + ")"
	switch s.dialect {
	case sqlscan.MySQL: // MySQL may answer IN with a scan, which waits for the rows that are not committed yet
		statement = "DELETE j FROM (SELECT " + strings.Join(list, " AS id UNION ALL SELECT ") + " AS id) ids " +
			"STRAIGHT_JOIN " + s.table() + " j FORCE INDEX (PRIMARY) ON j.id = ids.id"
	case sqlscan.SQLite:
		_, err := r.exec(ctx, statement)
		return err
	}
	tx, err := r.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}) // this level locks no gaps
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // it fails after a commit
	if _, err := tx.ExecContext(ctx, statement); err != nil {
		return err
	}
	return tx.Commit()
}
