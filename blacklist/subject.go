package blacklist

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Subject is whom a ban falls on: an address, a network or a user. Subjects
// are comparable, and the zero Subject is nobody.
type Subject struct {
	network netip.Prefix
	user    string // as String returns it
}

const maxUserID = 128

var digestedUser = regexp.MustCompile(`^user#[\w-]{22}$`)

// IP returns the subject for one address.
func IP(addr netip.Addr) Subject { return Subject{network: ipset.Single(addr)} }

// Network returns the subject for every address in prefix.
func Network(prefix netip.Prefix) Subject { return Subject{network: ipset.Canonical(prefix)} }

// User returns the subject for a user. An id that is longer than 128 bytes or
// is not printable is kept as a digest, and shows as "user#<digest>".
func User(id string) Subject {
	switch {
	case id == "":
		return Subject{}
	case len(id) > maxUserID || !utf8.ValidString(id) || strings.ContainsFunc(id, unicode.IsControl):
		return Subject{user: "user#" + keytext.Digest(id)}
	}
	return Subject{user: "user:" + id}
}

// ParseSubject reads an address, a CIDR or "user:<id>".
func ParseSubject(text string) (Subject, error) {
	if id, ok := strings.CutPrefix(text, "user:"); ok && id != "" {
		return User(id), nil
	}
	if digestedUser.MatchString(text) {
		return Subject{user: text}, nil
	}
	network, err := ipset.ParseNetwork(strings.TrimSpace(text))
	if err != nil {
		return Subject{}, fmt.Errorf("blacklist: subject %.80q is not an address, a CIDR or user:<id>", text)
	}
	return Subject{network: network}, nil
}

// Network returns the subject's addresses. It is not valid for a user.
func (s Subject) Network() netip.Prefix { return s.network }

// String returns the form that ParseSubject reads.
func (s Subject) String() string {
	if !s.network.IsValid() {
		return s.user
	}
	return ipset.Format(s.network)
}

// MarshalText implements encoding.TextMarshaler.
func (s Subject) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler through ParseSubject.
func (s *Subject) UnmarshalText(text []byte) (err error) {
	*s, err = ParseSubject(string(text))
	return err
}
