package middleware

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/blacklist"
)

// This file reads subjects that an operator has typed. Its checks are not in blacklist.ParseSubject, which must
// read back any subject that code has made, however odd.

var (
	quotedUser     = regexp.MustCompile(`(?i)^\s*user\s*"[^"]*"\s*$`)
	afterFirstWord = regexp.MustCompile(`(?is)user\s*[:"]\s*\S+(.*)`) // captures the rest of a user's id
	numericID      = regexp.MustCompile(`^\d+$`)
	ipv4Start      = regexp.MustCompile(`^\d+\.(\d+\.?){0,2}$`)
	ipv6Start      = regexp.MustCompile(`^[[:xdigit:]]+:([[:xdigit:]]+:?){0,6}$`)
)

// checkNotList refuses a text such as "user:7, user:8", which ParseSubject reads as one user with an odd id.
func checkNotList(text string) error {
	parts := afterFirstWord.FindStringSubmatch(text)
	if parts == nil || quotedUser.MatchString(text) {
		return nil
	}
	laterWords := strings.Fields(parts[1])
	if strings.ContainsAny(text, ",;") || slices.ContainsFunc(laterWords, namesSomeone) {
		return fmt.Errorf(`subject %.80q looks like a list: `+
			`give one at a time, or put a single id in quotes, as in user"Lee, Ann"`, text)
	}
	return nil
}

// namesSomeone reports whether a word could stand for a caller by itself: it is a subject or a numeric id.
func namesSomeone(word string) bool {
	_, err := blacklist.ParseSubject(word)
	return err == nil || numericID.MatchString(word)
}

// networkStartingWith reads the first groups of an address, so that "203.0.113." is 203.0.113.0/24.
func networkStartingWith(text string) (s blacklist.Subject, ok bool) {
	text = strings.TrimSpace(text)
	groups := strings.FieldsFunc(text, func(r rune) bool { return r == '.' || r == ':' })
	var cidr string
	switch {
	case ipv4Start.MatchString(text):
		cidr = fmt.Sprintf("%s%s/%d", strings.Join(groups, "."), strings.Repeat(".0", 4-len(groups)), 8*len(groups))
	case ipv6Start.MatchString(text):
		cidr = fmt.Sprintf("%s::/%d", strings.Join(groups, ":"), 16*len(groups))
	}
	s, err := blacklist.ParseSubject(cidr)
	return s, err == nil
}
