package cluster

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
)

// Flush says how much of the cache must go. A greater one includes a lesser.
type Flush int

// The flushes.
const (
	NoFlush Flush = iota
	// FlushEntries follows a loss of Redis's data.
	FlushEntries
	// FlushAll follows writes that nobody can tell of, and takes the filters too.
	FlushAll
)

// View is the membership at one moment. Times are Redis's, in microseconds.
type View struct {
	Now int64
	// Applied is a time whose view, or a later one, every member has applied.
	Applied int64
	Members []string
	// Joins is the highest number that the journal has given to a member.
	Joins int64

	server string
	heard  map[string]int64 // by database, the last heartbeat of an established member, as of the last full view
	digest int64
	// items gives the time at which each item in force was added.
	items   map[Item]int64
	retired []retiredItem
	gone    []string // former members whose records are still there
	// flushAt is set while the whole cache must be invalidated, and lostAt equals it if only data was lost.
	flushAt, lostAt string
	// fields names the members and items, to put them back if Redis loses them.
	fields []any

	// These two are about the member that asked.
	joined bool // it was not in the membership
	mark   int64
}

// retiredItem is an item that writers have stopped following.
type retiredItem struct {
	Item
	deadline     int64 // it was followed until then
	field, value string
}

// parseView reads the reply to a heartbeat.
func parseView(fields []string, last View) View {
	v := View{items: map[Item]int64{}, heard: map[string]int64{}}
	if len(fields) > 0 && fields[0] == "same" {
		v = last
	}
	for pair := range slices.Chunk(fields, 2) {
		v.parseField(pair[0], pair[1])
	}
	v.gone = slices.DeleteFunc(v.gone, func(id string) bool { return slices.Contains(v.Members, id) })
	return v
}

func (v *View) parseField(field, value string) {
	first, second, _ := strings.Cut(value, " ")
	number, _ := strconv.ParseInt(first, 10, 64)
	at, _ := strconv.ParseInt(second, 10, 64)
	var item Item
	switch kind, rest, _ := strings.Cut(field, ":"); {
	case kind == "now":
		v.mark, v.Now = number, at
	case kind == "beat":
		v.digest = at
	case kind == "scan":
		v.Applied = at
	case kind == "joined":
		v.joined = value == "1"
	case kind == "joins":
		v.Joins = number
	case kind == "server":
		v.server = value
	case kind == "h":
		v.heard[rest] = number
	case kind == "flush":
		v.flushAt = value
	case kind == "lost":
		v.lostAt = value
	case kind == "w":
		v.gone = append(v.gone, rest)
	case kind == "m":
		v.Members, v.fields = append(v.Members, rest), append(v.fields, field)
	case kind != "i" || json.Unmarshal([]byte(rest), &item) != nil:
	case at == 0:
		v.retired = append(v.retired, retiredItem{item, number, field, value})
	default:
		v.items[item] = max(v.items[item], at)
		v.fields = append(v.fields, field)
	}
}

func (v View) flush() Flush {
	switch v.flushAt {
	case "":
		return NoFlush
	case v.lostAt:
		return FlushEntries
	}
	return FlushAll
}

// abandoned returns what writers stopped following when the retired items
// ended. What another item has kept them following all along is left out.
func (v View) abandoned() *Catalog {
	var items []Item
	for _, retired := range v.retired {
		item := retired.Item
		item.Watch = Watch{} // its entries end with its stamp
		for other, added := range v.items {
			if added <= retired.deadline {
				item = item.without(other)
			}
		}
		items = append(items, item)
	}
	return NewCatalog(items)
}
