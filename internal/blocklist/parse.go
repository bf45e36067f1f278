// Package blocklist reads lists of addresses as people publish and save them, and downloads them.
//
// Most lists have one entry on each line: an address, a network or a range. A line is
// split into cells, whether it is words, CSV or a JSON object, and the cells that
// look like addresses make the entry. A header only settles what they leave open.
// A JSON document, nginx's configuration and Tor's exit list are known by how they
// start, and each has a reader of its own.
//
// Whatever could mean two things refuses the whole list, since a list that is
// half read bans the wrong people, or too few, and nobody notices.
package blocklist

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// The largest list that Parse accepts.
const (
	MaxEntries = 2_000_000
	MaxBytes   = 128 << 20
)

const maxTitles = 10

// ErrTooLarge is returned for a list past MaxEntries or MaxBytes.
var ErrTooLarge = errors.New("list is over 2,000,000 entries or 128 MiB")

// List is what Parse has read.
type List struct {
	// Networks are canonical, and may repeat. A range gives as many as it needs.
	Networks []netip.Prefix
	// Titles are the lines that were skipped as a title or a header.
	Titles []Line
}

// Parse reads a list. One bad line refuses it, with an error that gives the line, its text and the cause.
func Parse(r io.Reader) (List, error) { return parse(r, MaxEntries, MaxBytes) }

func parse(r io.Reader, maxEntries int, maxBytes int64) (List, error) {
	text := newLines(r, maxBytes)
	found := &collector{maxEntries: maxEntries}
	read := readLines
	if isDocument(text.head()) {
		read = readDocument
	}
	if err := read(text, found); err != nil {
		return List{}, err
	}
	return found.finish()
}

// parser reads a list line by line.
type parser struct {
	lines    *lines
	splitter *splitter
	found    *collector

	// nginx and isTor are set by the first line in their form, and hold for the rest of the list.
	nginx *nginxReader
	isTor bool

	header header // the last title
	// column is the cell that held the first entry, and must hold the others. It is -1 until then.
	column    int
	separator rune // of the last row or title
	hasLabels bool
}

func readLines(text *lines, found *collector) error {
	p := parser{lines: text, splitter: newSplitter(), found: found, column: -1}
	for text.next() {
		if err := p.read(); err != nil {
			return cmp.Or(text.err(), text.current.refuse(err))
		}
	}
	if err := text.err(); err != nil || p.nginx == nil {
		return err
	}
	return p.nginx.finish()
}

func (p *parser) read() error {
	text := strings.TrimFunc(p.lines.current.Text, isBlank)
	if skip, err := p.skips(text); skip || err != nil {
		return err
	}
	if p.found.isEmpty() && p.nginx == nil && !p.isTor {
		p.isTor = startsTor.MatchString(text)
		if startsNginx.MatchString(text) {
			p.nginx = &nginxReader{found: p.found}
		}
	}
	switch {
	case p.nginx != nil:
		return p.nginx.read(Line{p.lines.current.Number, text})
	case p.isTor:
		return p.add(torEntry(text))
	case isObject(text):
		return p.add(objectEntry(text))
	}
	if span, err := labelledRange(text, p.hasLabels); span.IsValid() || err != nil {
		p.hasLabels = true
		return p.add(entry{span: span}, err)
	}
	return p.readCells()
}

// skips is true of blank lines, of comments, and of a header that comes again where files were joined.
func (p *parser) skips(text string) (bool, error) {
	if text == "" || text[0] != '#' && text[0] != ';' {
		return text == "" || text == p.header.text && !p.found.isEmpty(), nil
	}
	// Where the address is not in the first column, that column could start like a comment.
	comesLater := p.column > 0 || p.column < 0 && slices.Index(p.header.roles, addressRole) > 0
	switch {
	case !comesLater || !strings.ContainsRune(text, p.separator) || !holdsAddress.MatchString(text):
		return true, nil
	case text[0] == ';':
		return p.separator != ';', nil
	}
	return false, errors.New("it may be a comment or a row: remove it, or put its first cell in quotes")
}

func (p *parser) readCells() error {
	// Only under a header is a list surely CSV. In another, a stray quote must not swallow the next lines.
	for p.header.separator != 0 && hasOpenQuote(withoutComment(p.lines.current.Text)) {
		if !p.lines.extend() {
			return errors.New("a quote is not closed")
		}
	}
	line := p.lines.current
	cells, separator, err := p.splitter.split(withoutComment(line.Text), p.header.separator)
	if err != nil || isEmpty(cells) {
		return err
	}
	if saysAllow(cells) {
		return errAllows
	}
	p.separator = separator
	if p.found.isEmpty() && len(p.found.Titles) < maxTitles && isTitle(line.Text, cells) {
		p.found.Titles, p.header = append(p.found.Titles, line), newHeader(line.Text, cells, separator)
		return nil
	}
	e, err := newRow(cells, separator, p.header).entry()
	if p.column < 0 {
		p.column = e.column
	}
	if err == nil && e.column != p.column {
		err = fmt.Errorf("column %d, where the first entry was, holds no address", p.column+1)
	}
	return p.add(e, err)
}

// add passes over the zero entry, which stands for a line that only describes the list.
func (p *parser) add(e entry, err error) error {
	if err != nil || !e.span.IsValid() {
		return err
	}
	return p.found.add(e, p.lines.current)
}

// notTitle matches the start of a broken address, a host name, a user's subject, markup
// or a JSON array, and an address that a spreadsheet has taken for a number.
var notTitle = regexp.MustCompile(`^(\S*\w[.:][\w/*]|[<\[]|[\d,]{5,}(E\+\d+)?$)`)

// isTitle is strict, or a bad first entry would be skipped as one.
func isTitle(text string, cells []string) bool {
	return !holdsAddress.MatchString(text) && !notTitle.MatchString(cells[0]) && !isBinary(text)
}
