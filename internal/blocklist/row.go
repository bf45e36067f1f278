package blocklist

import (
	"errors"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"go4.org/netipx"

	"github.com/ginshield/ginshield/internal/ipset"
)

var (
	hostName = regexp.MustCompile(`^[\w.-]*[A-Za-z][\w.-]*$`)

	errSeveral   = errors.New(`it holds several addresses: write one entry on each line, and a range with a dash or under the header "start,end"`)
	errHostsFile = errors.New("it is from a hosts file, which lists names and not addresses to ban")
	errNoEnd     = errors.New("it may have been cut short: the network's end or length is missing")
)

// row is the cells of a line, and what the header says of each.
type row struct {
	cells     []string
	separator rune
	roles     []role
	// allNamed is true if each cell has a name, so that one without a role can be a remark.
	allNamed bool
	// hasLabel is true if the cells have no names, and are like start,end,label.
	hasLabel bool
}

func newRow(cells []string, separator rune, h header) row {
	return row{cells: cells, separator: separator, roles: h.roles, allNamed: h.separator != 0 && len(cells) <= len(h.roles)}
}

func (r row) is(column int, want role) bool {
	return column < len(r.roles) && r.roles[column]&want != 0
}

// entry is what one line bans.
type entry struct {
	span   netipx.IPRange
	column int
	// sized is 1 if a number beside a single address seems to be the size of its network,
	// -1 if it cannot be, and 0 if there is no such number or it could be either.
	sized int
	// guessed is true of a range that only a label tells from two entries.
	guessed bool
}

func (r row) entry() (e entry, err error) {
	if len(r.cells) == 1 && len(r.roles) <= 1 {
		e.span, err = parseSpan(r.cells[0])
		if err == nil { // as in most lists
			return e, nil
		}
	}
	e.column = r.entryColumn()
	if e.column < 0 {
		return e, errNoAddress
	}
	words := r.cells[e.column : e.column+1]
	e.span, err = parseSpan(words[0])
	if err != nil {
		words = wordsOf(words[0])
		e.span, err = parseSpan(words[0])
		if err != nil {
			return e, err
		}
	}
	r.hasLabel = !r.allNamed && e.column == 0 && len(words) == 1 && len(r.cells) > 2 && isLabel(r.cells[2])
	if len(words) > 1 && r.allNamed { // a remark inside the cell is under no name of its own
		r.allNamed, r.roles = false, nil
	}
	r.cells = slices.Concat(r.cells[:e.column], words, r.cells[e.column+1:])
	if addr := e.span.From(); isSingle(e.span) && (addr.IsLoopback() || addr.IsUnspecified()) && r.namesAHost(len(words)) {
		return e, errHostsFile
	}
	return r.withOtherCells(e)
}

// entryColumn returns the cell that holds the entry, or -1. Unless the header names it, it is the first one like an address.
func (r row) entryColumn() int {
	first, namedAnother := -1, false
	for column, cell := range r.cells {
		switch {
		case !likeAddress(cell):
			namedAnother = namedAnother || r.allNamed && r.roles[column] == addressRole
		case r.is(column, addressRole|startRole):
			return column
		case first < 0 && !r.is(column, endRole|lengthRole):
			first = column
		}
	}
	if namedAnother {
		return -1
	}
	return first
}

// namesAHost reports whether spaces or a tab, and then a name, follow the first word.
func (r row) namesAHost(words int) bool {
	return (words > 1 || r.separator == '\t' && !r.allNamed) && len(r.cells) > 1 && hostName.MatchString(r.cells[1])
}

// withOtherCells widens an entry by the cells that give its end, its mask or its length.
func (r row) withOtherCells(e entry) (_ entry, err error) {
	var remarks []int
	for column := range max(len(r.cells), len(r.roles)) {
		switch {
		case column == e.column:
		case column >= len(r.cells) || !likeAddress(r.cells[column]):
			remarks = append(remarks, column)
		default:
			e, err = r.withAddress(e, column)
			if err != nil {
				return e, err
			}
		}
	}
	for i := 0; i < len(remarks) && err == nil && isSingle(e.span); i++ {
		e, err = r.withRemark(e, remarks[i])
	}
	return e, err
}

// withAddress takes an entry, and another cell that is like an address.
func (r row) withAddress(e entry, column int) (_ entry, err error) {
	cell, from, single := r.cells[column], e.span.From(), isSingle(e.span)
	other, _ := ipset.ParseAddr(cell)
	toOther := netipx.IPRangeFrom(from, other)
	follows := single && column == e.column+1
	switch same, _ := parseSpan(cell); {
	case same == e.span:
	case single && r.is(column, endRole) && r.is(e.column, startRole|addressRole):
		e.span, err = parseSpan(from.String() + "-" + cell)
	case single && isMask(from, other, r.is(column, lengthRole)):
		e.span, err = parseSpan(from.String() + "/" + cell)
	case follows && isBlock(toOther):
		e.span = toOther
	case follows && r.hasLabel && isLikelyRange(toOther):
		e.span, e.guessed = toOther, true
	case r.allNamed && r.is(e.column, addressRole) && r.roles[column] == 0 && !isNarrow(toOther):
		// A remark, such as who reported it.
	default:
		err = errSeveral
	}
	return e, err
}

// isLabel is false of a number, such as the port in a log's "source,target,port".
func isLabel(cell string) bool { return strings.ContainsFunc(cell, unicode.IsLetter) }

// withRemark takes a single address, and a cell that is no address or is missing.
func (r row) withRemark(e entry, column int) (_ entry, err error) {
	addr, cell := e.span.From(), ""
	if column < len(r.cells) {
		cell = r.cells[column]
	}
	digits, hasSlash := strings.CutPrefix(cell, "/")
	number, notNumber := strconv.ParseUint(digits, 10, 31)
	isEnd := r.is(e.column, startRole) && r.is(column, endRole)
	switch {
	case cell == "" && isRound(addr) && (isEnd || r.is(column, lengthRole) && !r.is(column, addressRole)):
		err = errNoEnd
	case cell != "" && isEnd:
		err = errShortRange
	case notNumber == nil && (hasSlash || r.is(column, lengthRole)):
		e.span, err = parseSpan(addr.String() + "/" + digits)
	case notNumber == nil && e.sized <= 0:
		e.sized = isSize(addr, int(number))
	}
	if !isSingle(e.span) {
		e.sized = 0
	}
	return e, err
}

// isSize gives entry.sized. A size may be a prefix length or a count of addresses.
func isSize(addr netip.Addr, number int) int {
	fits := netip.PrefixFrom(addr, number).Masked().Addr() == addr
	switch {
	case fits && number > addr.BitLen()-5:
		return 0
	case number >= 8 && (fits || isRound(addr)):
		return 1
	}
	return -1
}
