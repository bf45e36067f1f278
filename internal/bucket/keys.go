package bucket

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// keyspace is the prefix of the keys in Redis. A caller's Key reaches them only as a digest.
type keyspace string

// bucketName is part of a bucket's key, since under another limit its time would mean another number of tokens.
func bucketName(l Limit) string {
	return strconv.Itoa(l.Rate) + "/" + strconv.FormatInt(int64(l.Period), 36) + "/" + strconv.Itoa(l.Burst)
}

// anchor returns the key that decides a part's slot on a Cluster: its bucket's, or else that of the plan; see inherit.go.
func (prefix keyspace) anchor(fixed *fixedLimit, digest string) string {
	if fixed == nil {
		return string(prefix) + ":plan:" + digest
	}
	return string(prefix) + ":rate:" + fixed.name + ":" + digest
}

// record returns the key of the record beside an anchor.
func (prefix keyspace) record(anchor string) string {
	return string(prefix) + ":usage:{" + anchor + "}"
}

// entryName is a limit's name in a record. It holds all that is needed to carry its usage to another.
func entryName(s shape) string {
	return fmt.Sprintf("%d/%d/%d/%d", s.Rate, s.Period, s.Burst, s.interval)
}

// currentLimits returns those of a record as spend.lua writes it.
func currentLimits(record string) (limits []Limit) {
	entries, known := strings.CutPrefix(record, "1 ")
	if !known {
		return nil
	}
	for entry := range strings.FieldsSeq(entries) {
		var rate, burst int
		var period time.Duration
		if _, err := fmt.Sscanf(entry, "%d/%d/%d/", &rate, &period, &burst); err == nil && strings.HasSuffix(entry, "*") {
			limits = append(limits, Limit{Rate: rate, Period: period, Burst: burst})
		}
	}
	return limits
}
