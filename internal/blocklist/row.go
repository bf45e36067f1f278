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

	errSeveral = errors.New(`it holds several addresses: write one entry on each line, ` +
		`and a range with a dash or under the header "start,end"`)
	errHostsFile = errors.New("it is from a hosts file, which lists names and not addresses to ban")
	errNoEnd     = errors.New("it may have been cut short: the network's end or length is missing")
)

// row is the cells of a line, and what the header says of each.
type row struct {
	cells     []string
	separator rune
	roles     []role
	// allNamed is true if the header names every cell. An address in a column without a role can
	// then be taken for a remark.
	allNamed bool
	// hasLabel is true if the cells have no names, and are like start,end,label.
	hasLabel bool
}

func newRow(cells []string, separator rune, h header) row {
	allNamed := h.separator != 0 && len(cells) <= len(h.roles)
	return row{cells: cells, separator: separator, roles: h.roles, allNamed: allNamed}
}

// is reports whether the header gives a column any of the roles in want.
func (r row) is(column int, want role) bool {
	return column < len(r.roles) && r.roles[column]&want != 0
}

// entry is what one line bans.
type entry struct {
	span   netipx.IPRange
	column int // the cell that holds the address, or the range's start
	// sized is 1 if a number beside a single address seems to be the size of its network,
	// -1 if it cannot be, and 0 if there is no such number or it could be either.
	sized int
	// guessed is true for a range made of two addresses that could also be two entries, where only
	// the label after them suggests a range.
	guessed bool
}

// entry returns what the row bans: the address in the entry's column, widened by any other cell
// that gives its end, mask or length.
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
	if len(words) > 1 && r.allNamed { // the cell's further words become cells, which the header does not name
		r.allNamed, r.roles = false, nil
	}
	r.cells = slices.Concat(r.cells[:e.column], words, r.cells[e.column+1:])
	addr := e.span.From()
	isLocal := isSingle(e.span) && (addr.IsLoopback() || addr.IsUnspecified())
	if isLocal && r.namesAHost(len(words)) {
		return e, errHostsFile
	}
	return r.withOtherCells(e)
}

// entryColumn returns the column that holds the entry, or -1 if there is none. That is the column
// that the header names as the address or the start, or else the first that looks like an address.
// If the header names an address column and that cell holds no address, no other cell is taken in
// its place.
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

// namesAHost reports whether the first word is followed by spaces or a tab and then a host's name,
// as in a hosts file. words is the number of words in the entry's cell.
func (r row) namesAHost(words int) bool {
	splitByBlanks := words > 1 || r.separator == '\t' && !r.allNamed
	return splitByBlanks && len(r.cells) > 1 && hostName.MatchString(r.cells[1])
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

// withAddress returns the entry as changed by another cell that looks like an address. That cell
// may repeat the entry, give its end or its netmask, or be a remark. Anything else is an error.
func (r row) withAddress(e entry, column int) (_ entry, err error) {
	cell := r.cells[column]
	from := e.span.From()
	single := isSingle(e.span)
	other, _ := ipset.ParseAddr(cell)
	toOther := netipx.IPRangeFrom(from, other)
	follows := single && column == e.column+1
	cellSpan, _ := parseSpan(cell)
	switch {
	case cellSpan == e.span:
		// The cell repeats the entry.
	case single && r.is(column, endRole) && r.is(e.column, startRole|addressRole):
		e.span, err = parseSpan(from.String() + "-" + cell)
	case single && isMask(from, other, r.is(column, lengthRole)):
		e.span, err = parseSpan(from.String() + "/" + cell)
	case follows && isBlock(toOther):
		e.span = toOther
	case follows && r.hasLabel && isLikelyRange(toOther):
		e.span, e.guessed = toOther, true
	case r.allNamed && r.is(e.column, addressRole) && r.roles[column] == 0 && !isNarrow(toOther):
		// The cell is a remark, such as the address that reported the entry.
	default:
		err = errSeveral
	}
	return e, err
}

// isLabel reports whether a cell has a letter. A number is no label, since it may be the port in a
// log's "source,target,port".
func isLabel(cell string) bool { return strings.ContainsFunc(cell, unicode.IsLetter) }

// withRemark returns the entry of a single address as changed by a cell that is not an address, or
// is missing. A prefix length widens the entry, and any other number sets entry.sized. It is an
// error if the header promises an end or a length that the cell does not give.
func (r row) withRemark(e entry, column int) (_ entry, err error) {
	addr, cell := e.span.From(), ""
	if column < len(r.cells) {
		cell = r.cells[column]
	}
	digits, hasSlash := strings.CutPrefix(cell, "/")
	number, notNumber := strconv.ParseUint(digits, 10, 31)
	isEnd := r.is(e.column, startRole) && r.is(column, endRole)
	isOnlyLength := r.is(column, lengthRole) && !r.is(column, addressRole)
	switch {
	case cell == "" && isRound(addr) && (isEnd || isOnlyLength):
		err = errNoEnd
	case cell != "" && isEnd:
		err = errShortRange
	case notNumber == nil && (hasSlash || r.is(column, lengthRole)):
		e.span, err = parseSpan(addr.String() + "/" + digits)
	case notNumber == nil && e.sized <= 0:
		e.sized = sizeVote(addr, int(number))
	}
	if !isSingle(e.span) {
		e.sized = 0
	}
	return e, err
}

// sizeVote returns the value of entry.sized for a number beside an address: 1 if the number seems
// to be the size of a network there, -1 if it cannot be, and 0 if it could be either. A size may be
// a prefix length or a count of addresses.
func sizeVote(addr netip.Addr, number int) int {
	fits := netip.PrefixFrom(addr, number).Masked().Addr() == addr
	switch {
	case fits && number > addr.BitLen()-5:
		return 0
	case number >= 8 && (fits || isRound(addr)):
		return 1
	}
	return -1
}
