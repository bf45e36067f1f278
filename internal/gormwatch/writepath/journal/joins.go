package journal

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"time"
)

// One row counts the instances that have joined the fleet. After a failover or a restart of
// Redis, it shows whether an instance came and went that the others have not heard of.

// maxAttempts bounds the tries to raise the count while others are doing so.
const maxAttempts = 20

// Joins returns the count of joins. It reports false if the count cannot be read within writeWait.
func (j *Journal) Joins() (count int64, ok bool) {
	ctx, cancel := context.WithTimeout(context.Background(), writeWait)
	defer cancel()
	count, err := j.joins(ctx, j.state.Load())
	return count, err == nil
}

func (j *Journal) joins(ctx context.Context, s *state) (count int64, err error) {
	if !s.usable {
		return 0, errRemoved
	}
	err = j.db.QueryRowContext(ctx, "SELECT data FROM "+s.table()+" WHERE id = 0").Scan(&count)
	return count, err
}

// CountJoin raises the count of joins, and returns the new count. If that takes longer than writeWait, it reports
// false and goes on in the background, and a later call returns the count. Calls must not overlap.
func (j *Journal) CountJoin() (count int64, ok bool) {
	wait := time.Duration(0)
	if j.joining == nil {
		result := make(chan int64, 1)
		j.joining = result
		wait = writeWait
		j.writes.Go(func() { result <- j.raiseJoins() })
	}
	select {
	case count = <-j.joining:
		j.joining = nil
	case <-time.After(wait + time.Millisecond):
	}
	return count, count != 0
}

// raiseJoins raises the count by compare-and-swap, and returns the new count, or 0 if it fails.
func (j *Journal) raiseJoins() int64 {
	ctx, cancel := context.WithTimeout(j.writes.Context(), queryTimeout)
	defer cancel()
	s := j.state.Load()
	for range maxAttempts {
		old, err := j.joins(ctx, s)
		// The count is never below the clock, so that it still rises after the table has been restored or emptied.
		count := max(old+1, time.Now().UnixMilli())
		text := literal(strconv.FormatInt(count, 10))
		statement := fmt.Sprintf("UPDATE %s SET data = %s WHERE id = 0 AND data = '%d'", s.table(), text, old)
		if errors.Is(err, sql.ErrNoRows) {
			statement = s.insertRow("0", joinCount, "", text)
		} else if err != nil {
			break
		}
		var changed int64
		ran := j.writeGate.between(lockWait, func() { changed, _ = j.exec(ctx, statement) })
		if !ran {
			j.writes.Sleep(lockWait)
		}
		if changed == 1 {
			return count
		}
	}
	j.writes.Sleep(10 * time.Second) // before the next try
	return 0
}
