package blocklist

import (
	"regexp"
	"strings"
)

// role is what a column's name says that the column holds. It is a set of bits, since a name such
// as "cidr" may mean an address or a length.
type role uint8

const (
	addressRole role = 1 << iota
	startRole
	endRole
	lengthRole // a prefix length or a netmask
)

var (
	notLetters = regexp.MustCompile(`[^a-z]+`)
	// noise matches the words that may stand around the word that gives a role, as around "start"
	// in "ip_range_start".
	noise     = regexp.MustCompile(`ipv?|addr(ess)?(es)?|range|network|subnet|net|block`)
	roleNames = map[string]role{
		"start": startRole, "first": startRole, "from": startRole, "begin": startRole, "starting": startRole,
		"end": endRole, "last": endRole, "to": endRole, "until": endRole, "stop": endRole, "ending": endRole,
		"bits": lengthRole, "mask": lengthRole, "prefixlen": lengthRole, "prefixlength": lengthRole,
		"masklen": lengthRole, "masklength": lengthRole, "maskbits": lengthRole, "cidrlength": lengthRole,
		"cidr": addressRole | lengthRole, "prefix": addressRole | lengthRole,
	}
)

// roleOf returns the role of a column or a JSON member with this name, or 0 if the name says nothing.
func roleOf(name string) role {
	name = notLetters.ReplaceAllString(strings.ToLower(name), "")
	rest := noise.ReplaceAllString(name, "")
	switch {
	case name == "subnet" || name == "netblock":
		return addressRole | lengthRole
	case rest == "" && name != "":
		return addressRole
	}
	return roleNames[rest]
}

// header is the line above the first entry. It may be a mere title, whose words have no roles.
type header struct {
	text      string
	roles     []role
	separator rune // 0 if the line has none, and is split at spaces
}

func newHeader(text string, cells []string, separator rune) header {
	h := header{text: strings.TrimFunc(text, isBlank), separator: separator}
	if separator == 0 {
		cells = strings.Fields(cells[0])
	}
	for _, name := range cells {
		h.roles = append(h.roles, roleOf(name))
	}
	return h
}
