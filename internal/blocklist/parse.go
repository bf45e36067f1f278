// Package blocklist reads lists of addresses as people publish and save them, and downloads them.
//
// Most lists have one entry on each line: an address, a network or a range. A line is split into
// cells, whether it is words, CSV or a JSON object, and the cells that look like addresses make the
// entry. A header is used only where the cells alone are ambiguous. A JSON document, nginx's
// configuration and Tor's exit list are recognised by how they start, and each has a reader of its
// own.
//
// If any line could mean two things, the whole list is refused, since a list that is half read bans
// the wrong people, or too few, and nobody notices.
//
// Start at parser.read in parse.go, which picks the reader for each line. row.go turns a line's
// cells into an entry, document.go reads a JSON document, and fetch.go downloads a list.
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

// maxTitles is the most lines before the first entry that may be skipped as titles or headers.
const maxTitles = 10

// ErrTooLarge is returned for a list past MaxEntries or MaxBytes.
var ErrTooLarge = errors.New("list is over 2,000,000 entries or 128 MiB")

// List is what Parse has read.
type List struct {
	// Networks are the entries in canonical form, and may repeat. A range appears as the networks
	// that make it up.
	Networks []netip.Prefix
	// Titles are the lines that were skipped as a title or a header.
	Titles []Line
}

// Parse reads a list. If one line is bad, it refuses the whole list, with an error that gives the
// line's number, its text and the cause.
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

	header header // made from the last line that was skipped as a title
	// column is the cell that held the first entry, and must hold the others. It is -1 until then.
	column    int
	separator rune // the separator of the last row or title
	hasLabels bool // an earlier line was a range with a label; see labelledRange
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

// read passes the current line to the reader for its form, and collects the entry that it holds.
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

// skips reports whether a line holds no entry: it is blank, a comment, or a header that comes again
// where files were joined. It returns an error for a line that could be either a comment or a row.
func (p *parser) skips(text string) (bool, error) {
	if text == "" {
		return true, nil
	}
	if text[0] != '#' && text[0] != ';' {
		repeatsHeader := text == p.header.text && !p.found.isEmpty()
		return repeatsHeader, nil
	}
	// If the address is not in the first column, a row's first cell could start like a comment.
	addressComesLater := p.column > 0 || p.column < 0 && slices.Index(p.header.roles, addressRole) > 0
	mayBeRow := addressComesLater && strings.ContainsRune(text, p.separator) && holdsAddress.MatchString(text)
	switch {
	case !mayBeRow:
		return true, nil
	case text[0] == ';':
		return p.separator != ';', nil
	}
	return false, errors.New("it may be a comment or a row: remove it, or put its first cell in quotes")
}

// readCells reads the current line as cells, which are a title, a header or the row of an entry.
func (p *parser) readCells() error {
	// A quoted cell may span lines only under a header with a separator, where the list is surely
	// CSV. In any other list, a stray quote must not swallow the next lines.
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
		p.found.Titles = append(p.found.Titles, line)
		p.header = newHeader(line.Text, cells, separator)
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

// add takes a reader's results, and collects the entry unless there is an error. It skips the zero
// entry, which stands for a line that only describes the list.
func (p *parser) add(e entry, err error) error {
	if err != nil || !e.span.IsValid() {
		return err
	}
	return p.found.add(e, p.lines.current)
}

// notTitle matches the start of a broken address, a host name, a user's subject, markup
// or a JSON array, and an address that a spreadsheet has taken for a number.
var notTitle = regexp.MustCompile(`^(\S*\w[.:][\w/*]|[<\[]|[\d,]{5,}(E\+\d+)?$)`)

// isTitle reports whether a line can be skipped as a title or a header. It is strict, since a bad
// first entry would otherwise be skipped instead of refused.
func isTitle(text string, cells []string) bool {
	return !holdsAddress.MatchString(text) && !notTitle.MatchString(cells[0]) && !isBinary(text)
}
