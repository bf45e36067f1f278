package blocklist

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Line is one line of a list, or several if a quoted cell holds line ends.
type Line struct {
	Number int
	Text   string
}

func (l Line) String() string {
	return fmt.Sprintf("line %d: %.80q", l.Number, strings.TrimSpace(l.Text))
}

// refuse returns the error that refuses a list because of this line.
func (l Line) refuse(cause error) error {
	if errors.Is(cause, ErrTooLarge) { // no fault of this line
		return cause
	}
	if isBinary(l.Text) {
		cause = errors.New("it is not text: unpack the list, or save it as UTF-8")
	}
	return fmt.Errorf("%v: %w", l, cause)
}

// isBinary reports whether a line has control characters that a text file would not have.
func isBinary(line string) bool {
	return strings.ContainsFunc(line, func(r rune) bool { return r < '\t' })
}

// lines reads a text line by line, up to a limit on its size, and decodes UTF-16 if the text starts
// with a byte order mark. It never gives a line that was cut short by the limit or by a failed
// read.
type lines struct {
	source  *io.LimitedReader
	text    *bufio.Reader
	scanner *bufio.Scanner
	count   int
	current Line
}

func newLines(r io.Reader, maxBytes int64) *lines {
	l := &lines{source: &io.LimitedReader{R: r, N: maxBytes + 1}}
	decoded := transform.NewReader(l.source, unicode.BOMOverride(transform.Nop))
	l.text = bufio.NewReaderSize(decoded, bufio.MaxScanTokenSize)
	l.scanner = bufio.NewScanner(l.text)
	l.scanner.Split(splitLines)
	return l
}

// head returns the start of the text, as much as a line may hold, and leaves it unread.
func (l *lines) head() string {
	head, _ := l.text.Peek(l.text.Size()) // an error here comes again at the next read
	return string(head)
}

// all returns the whole text, for a caller that does not read it by lines.
func (l *lines) all() ([]byte, error) {
	text, err := io.ReadAll(l.text)
	return text, cmp.Or(l.err(), err)
}

func (l *lines) scan() bool {
	l.count++
	scanned := l.scanner.Scan()
	return scanned && l.err() == nil
}

// next makes the next line the current one. It reports false at the end of the text, or after an error.
func (l *lines) next() bool {
	ok := l.scan()
	l.current = Line{l.count, l.scanner.Text()}
	return ok
}

// extend appends the next line to the current one, for a quoted cell that spans lines. It reports
// false if there is no next line, or if the row has grown too long.
func (l *lines) extend() bool {
	const maxLinesInRow = 100
	if l.count-l.current.Number >= maxLinesInRow || len(l.current.Text) > bufio.MaxScanTokenSize {
		return false
	}
	if !l.scan() {
		return false
	}
	l.current.Text += "\n" + l.scanner.Text()
	return true
}

// err returns why reading has failed, or nil if it has not.
func (l *lines) err() error {
	switch err := l.scanner.Err(); {
	case l.source.N == 0:
		return ErrTooLarge
	case errors.Is(err, bufio.ErrTooLong):
		return fmt.Errorf("line %d: longer than 64 KiB", l.count)
	case err != nil:
		return fmt.Errorf("line %d: %w", l.count, err)
	}
	return nil
}

// splitLines is bufio.ScanLines, but also ends a line at a lone CR. Otherwise a file with such line
// ends that starts with a comment would read as one long comment, without its entries.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	i := bytes.IndexAny(data, "\r\n")
	if i >= 0 && i+1 < len(data) && data[i] == '\r' && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, atEOF)
}
