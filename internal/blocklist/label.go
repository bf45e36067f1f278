package blocklist

import (
	"errors"
	"regexp"
	"strings"

	"go4.org/netipx"
)

const rangeEnd = `(?:[\d.]+|[[:xdigit:]]{4}:[[:xdigit:]:]+)`

var (
	labelled = regexp.MustCompile(`^(.*?):\s*(` + rangeEnd + `\s*-\s*` + rangeEnd + `)$`)

	errLabelOrEntry = errors.New("it may be an entry with a remark, or a range with a label: start the remark with #")
)

// labelledRange reads "Some label:198.51.100.0-198.51.100.255", and returns the zero range for any other line.
//
// A label may hold anything, even an address. But a line that starts with an address may instead be
// an entry whose remark ends in a range. Such a line is taken to have a label only if earlierHad
// says that earlier lines had labels.
func labelledRange(text string, earlierHad bool) (netipx.IPRange, error) {
	if !strings.Contains(text, "-") || !strings.Contains(text, ":") {
		return netipx.IPRange{}, nil
	}
	parts := labelled.FindStringSubmatch(text)
	if _, err := parseSpan(text); parts == nil || err == nil {
		return netipx.IPRange{}, nil
	}
	span, err := parseSpan(parts[2])
	if err != nil {
		return netipx.IPRange{}, nil
	}
	label := parts[1]
	switch {
	case !likeAddress(strings.TrimLeftFunc(label, isPadding)):
		return span, nil
	case earlierHad && !strings.ContainsAny(label, "#;"):
		return span, nil
	case strings.ContainsAny(label, "#"+separators): // an entry, and then a comment or more cells
		return netipx.IPRange{}, nil
	}
	return netipx.IPRange{}, errLabelOrEntry
}
