package bucket

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// keyspace is the prefix of the keys in Redis. A caller's Key reaches them only as a digest.
type keyspace string

// bucketName returns a limit's name in the Redis keys of its buckets. The key must name the limit, because the
// stored time would mean another number of tokens under another limit.
func bucketName(l Limit) string {
	return strconv.Itoa(l.Rate) + "/" + strconv.FormatInt(int64(l.Period), 36) + "/" + strconv.Itoa(l.Burst)
}

// anchor returns the Redis key that decides a part's slot on a Cluster. It is the key of the fixed limit's bucket,
// or for a nil limit the key of the stored plan; see inherit.go.
func (prefix keyspace) anchor(fixed *fixedLimit, digest string) string {
	if fixed == nil {
		return string(prefix) + ":plan:" + digest
	}
	return string(prefix) + ":rate:" + fixed.name + ":" + digest
}

// record returns the Redis key of the record beside an anchor. The hash tag puts both keys in one slot.
func (prefix keyspace) record(anchor string) string {
	return string(prefix) + ":usage:{" + anchor + "}"
}

// entryName returns a limit's name in a record. The name holds all that spend.lua needs to carry the limit's usage
// to another limit.
func entryName(s shape) string {
	return fmt.Sprintf("%d/%d/%d/%d", s.Rate, s.Period, s.Burst, s.interval)
}

// currentLimits parses a record as spend.lua stores it, and returns the limits that a star marks as current.
func currentLimits(record string) (limits []Limit) {
	entries, known := strings.CutPrefix(record, "1 ")
	if !known {
		return nil
	}
	for entry := range strings.FieldsSeq(entries) {
		var rate, burst int
		var period time.Duration
		_, err := fmt.Sscanf(entry, "%d/%d/%d/", &rate, &period, &burst)
		if err == nil && strings.HasSuffix(entry, "*") {
			limits = append(limits, Limit{Rate: rate, Period: period, Burst: burst})
		}
	}
	return limits
}
