package blocklist

import (
	"bufio"
	"encoding/csv"
	"errors"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

const separators = ",;\t|"

var (
	quoted    = regexp.MustCompile(`"[^"]*"`)
	openQuote = regexp.MustCompile(`(^|[` + separators + `]) *"([^"]|"")*$`)
)

// IsBlank reports whether r is a space, or one of the invisible characters that come with pasted text.
func IsBlank(r rune) bool {
	return unicode.IsSpace(r) || r > unicode.MaxASCII && unicode.Is(unicode.Cf, r)
}

// isBlank is IsBlank, and also accepts the Ctrl-Z that ends a DOS file.
func isBlank(r rune) bool { return IsBlank(r) || r == '\x1a' }

// isPadding is isBlank, and also accepts what a spreadsheet puts around a cell to keep it text.
func isPadding(r rune) bool { return isBlank(r) || r == '"' || r == '\'' || r == '=' }

func isEmpty(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return cell != "" })
}

// saysAllow reports whether a cell is the word "allow", so that the row may not be a ban.
func saysAllow(cells []string) bool {
	return slices.ContainsFunc(cells, func(cell string) bool { return strings.EqualFold(cell, "allow") })
}

// withoutComment cuts a line at its first #, if that comes after an address and is not inside quotes.
func withoutComment(line string) string {
	before, _, found := strings.Cut(line, "#")
	if found && strings.Count(before, `"`)%2 == 0 && holdsAddress.MatchString(before) {
		return before
	}
	return line
}

// hasOpenQuote reports whether a quoted cell goes on in the next line.
func hasOpenQuote(line string) bool {
	return strings.Count(line, `"`)%2 == 1 && openQuote.MatchString(line)
}

// splitter reads one line at a time as CSV, because the separator may change from line to line.
type splitter struct{ buffer *bufio.Reader }

func newSplitter() *splitter { return &splitter{bufio.NewReader(nil)} }

// split returns a line's cells, and the separator between them. That is the preferred separator if
// the line has it outside quotes, and otherwise the first that the line has. A line without any is
// one cell, and its separator is 0.
func (s *splitter) split(line string, preferred rune) (cells []string, separator rune, err error) {
	bare := line
	if strings.Contains(line, `"`) {
		bare = quoted.ReplaceAllString(line, "_") // not empty, or a tab after it would pass for indentation
	}
	unindented := strings.TrimLeftFunc(bare, isBlank)
	switch at := strings.IndexAny(unindented, separators); {
	case preferred != 0 && strings.ContainsRune(bare, preferred):
		separator = preferred
	case at >= 0:
		separator = rune(unindented[at])
		line = strings.TrimLeftFunc(line, isBlank)
	default:
		return []string{strings.TrimFunc(line, isPadding)}, 0, nil
	}
	s.buffer.Reset(strings.NewReader(line))
	r := csv.NewReader(s.buffer)
	r.Comma = separator
	r.LazyQuotes = !strings.Contains(line, "\n") // a stray quote does no harm, unless it has swallowed other lines
	r.TrimLeadingSpace = separator != '\t'
	cells, err = r.Read()
	if err != nil {
		return nil, 0, errors.New("a quote is not closed where its cell ends")
	}
	for i := range cells {
		cells[i] = strings.TrimFunc(cells[i], isPadding)
	}
	return cells, separator, nil
}
