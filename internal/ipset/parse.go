package ipset

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"unicode"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The largest list that Parse accepts.
const (
	MaxEntries = 2_000_000
	MaxBytes   = 128 << 20
)

// ErrTooLarge is returned for a list past MaxEntries or MaxBytes.
var ErrTooLarge = errors.New("list is over 2,000,000 entries or 128 MiB")

// Parse reads a list with one address or CIDR a line. Text after # or ; and
// further columns are ignored. One bad line refuses the whole list.
func Parse(r io.Reader) ([]netip.Prefix, error) { return parse(r, MaxEntries, MaxBytes) }

func parse(r io.Reader, maxEntries int, maxBytes int64) ([]netip.Prefix, error) {
	limited := &io.LimitedReader{R: r, N: maxBytes + 1}
	lines := bufio.NewScanner(transform.NewReader(limited, textunicode.BOMOverride(transform.Nop)))
	lines.Split(splitLines)
	var networks []netip.Prefix
	number := 1
	for ; lines.Scan() && lines.Err() == nil; number++ {
		network, err := parseLine(lines.Text())
		if network.IsValid() {
			networks = append(networks, network)
		}
		if limited.N == 0 || len(networks) > maxEntries {
			return nil, ErrTooLarge
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	if err := lines.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, fmt.Errorf("line %d: longer than 64 KiB", number)
	} else if err != nil {
		return nil, fmt.Errorf("line %d: %w", number, err)
	}
	return networks, nil
}

// splitLines also ends a line at a lone CR. Otherwise such a file would read
// as one long comment, and empty its source.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	i := bytes.IndexAny(data, "\r\n")
	if i >= 0 && i+1 < len(data) && data[i] == '\r' && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, atEOF)
}

func parseLine(line string) (network netip.Prefix, err error) {
	content, _, _ := strings.Cut(line, "#")
	if strings.HasPrefix(strings.TrimLeftFunc(content, isPadding), ";") {
		return network, nil
	}
	for field := range strings.FieldsFuncSeq(content, isSeparator) {
		if !network.IsValid() {
			if network, err = ParseNetwork(field); err != nil {
				return network, err
			}
		} else if looksLikeNetwork(field) {
			// A range, a netmask or several entries: taking the first would ban too little.
			return netip.Prefix{}, fmt.Errorf("%.80q holds several addresses: write one address or CIDR a line", strings.TrimSpace(line))
		}
	}
	return network, nil
}

func looksLikeNetwork(field string) bool {
	if !strings.ContainsAny(field, ".:") {
		return false
	}
	_, err := ParseNetwork(strings.TrimPrefix(field, "-"))
	return err == nil
}

func isPadding(r rune) bool { return unicode.IsSpace(r) || r == '"' }

func isSeparator(r rune) bool { return isPadding(r) || r == ',' || r == ';' }
