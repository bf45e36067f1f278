package blocklist

import (
	"errors"
	"regexp"
	"strings"
)

var startsTor = regexp.MustCompile(`^(ExitNode +[[:xdigit:]]{40}$|ExitAddress +\d)`)

// torEntry reads a line of Tor's list of exit addresses. A line that only describes a relay or the
// list gives the zero entry.
func torEntry(text string) (e entry, err error) {
	keyword, rest, _ := strings.Cut(text, " ")
	switch keyword {
	case "ExitAddress":
		address, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
		e.span, err = parseSpan(address)
	case "ExitNode", "Published", "LastStatus", "Downloaded", "@type":
	default:
		err = errors.New("the list began as Tor's exit addresses, and this is no line of those")
	}
	return e, err
}
