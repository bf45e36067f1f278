package blocklist

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
)

// exemptWords is a pattern of the words which say that addresses are not to be banned.
const exemptWords = `allow|permit|accept|white|exclude|exclusion|except|exempt|` +
	`ignore|bypass|skip|trust|safe|good|unban|unblock|remove|delete`

var (
	// listName matches the letters of names such as "ips", "ipv6_prefixes" and "blocklist", which
	// say no more than "the entries".
	listName = regexp.MustCompile(`^((ipv?|addr|address|cidr|prefix|range|net|network|subnet|` +
		`block|blocked|black|ban|banned|deny|denied|list|data|item|entrie|result|value)(e?s)?)+$`)

	exemptName  = regexp.MustCompile(exemptWords + `|meta|error`)
	exemptValue = regexp.MustCompile(`^(pass|` + exemptWords + `)(d|[nt]?ed)?$|(allow|white|safe)[ _-]?list`)
	bannedName  = regexp.MustCompile(`^(is_?)?(block|ban|den[yi]|blacklist)([ne]*d)?$`)
)

func isListName(name string) bool {
	return listName.MatchString(notLetters.ReplaceAllString(strings.ToLower(name), ""))
}

// exempts reports whether a member says that its object is no ban, as "action": "allow",
// "whitelisted": true and "banned": false do.
func (m member) exempts() bool {
	switch m.value {
	case "true":
		return exemptName.MatchString(strings.ToLower(m.name))
	case "false":
		return bannedName.MatchString(strings.ToLower(m.name))
	}
	return exemptValue.MatchString(strings.ToLower(m.value))
}

// place is where a value is in a JSON document. The zero place is the document itself.
type place struct {
	path string // such as ".regions[].cidrs[]"
	// pattern is the path with * for each list's name, so that "prefixes" and "ipv6_prefixes" are alike.
	pattern string
}

// member returns the place of a member of the object at p.
func (p place) member(name string) place {
	if isListName(name) {
		return place{p.path + "." + name, p.pattern + ".*"}
	}
	return place{p.path + "." + name, p.pattern + "." + name}
}

// item returns the place of the items of the array at p.
func (p place) item() place { return place{p.path + "[]", p.pattern + "[]"} }

func (p place) isItem() bool { return strings.HasSuffix(p.pattern, "[]") }

// isInList reports whether the place is an item of an array that either has a list's name or is the
// whole document.
func (p place) isInList() bool { return p.pattern == "[]" || strings.HasSuffix(p.pattern, ".*[]") }

// isExempt reports whether a name on the path says that the values there are not to be banned.
func (p place) isExempt() bool { return exemptName.MatchString(strings.ToLower(p.path)) }

func (p place) refuse(line Line, cause error) error {
	return line.refuse(fmt.Errorf("in %.80s: %w", cmp.Or(p.path, "the document"), cause))
}
