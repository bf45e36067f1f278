package blacklist

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ginshield/ginshield/internal/blocklist"
	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Subject is what can be banned: an address, a network or a user. Subjects are comparable, and the
// zero Subject is nobody.
type Subject struct {
	network netip.Prefix
	user    string // in the form that String returns, such as "user:7"
}

const maxUserID = 128

var (
	digestedUser = regexp.MustCompile(`^user#[\w-]{22}$`)
	typedUser    = regexp.MustCompile(`(?is)^user\s*([:#"].+)`)
)

// IP returns the subject for one address.
func IP(addr netip.Addr) Subject { return Subject{network: ipset.Single(addr)} }

// Network returns the subject for every address in prefix.
func Network(prefix netip.Prefix) Subject { return Subject{network: ipset.Canonical(prefix)} }

// User returns the subject for a user, or the zero Subject for an empty id. An id that is longer
// than 128 bytes or is not printable is kept as a digest, and shows as user#<digest>. An id that
// starts or ends with a space shows in quotes, as user"7 ".
func User(id string) Subject {
	switch {
	case id == "":
		return Subject{}
	case len(id) > maxUserID || !utf8.ValidString(id) || strings.ContainsFunc(id, unicode.IsControl):
		return Subject{user: "user#" + keytext.Digest(id)}
	case id != trim(id):
		return Subject{user: `user"` + id + `"`}
	}
	return Subject{user: "user:" + id}
}

// ParseSubject reads an address, a CIDR or "user:<id>", as a person may type it. It ignores spaces
// around the parts, and the case of the word "user". The id is case-sensitive.
func ParseSubject(text string) (Subject, error) {
	s, err := parseSubject(text)
	if err != nil {
		return s, fmt.Errorf("blacklist: %w", err)
	}
	return s, nil
}

// parseSubject is ParseSubject without the package's name in front of its errors.
func parseSubject(text string) (Subject, error) {
	if parts := typedUser.FindStringSubmatch(trim(text)); parts != nil {
		mark, id := parts[1][0], parts[1][1:]
		switch {
		case mark == ':' && trim(id) != "":
			return User(trim(id)), nil
		case mark == '"' && len(id) > 1 && strings.HasSuffix(id, `"`):
			return User(id[:len(id)-1]), nil
		case digestedUser.MatchString("user" + parts[1]):
			return Subject{user: "user" + parts[1]}, nil
		}
	}
	network, err := ipset.ParseNetwork(trim(text))
	if errors.Is(err, ipset.ErrNotNetwork) {
		return Subject{}, fmt.Errorf("subject %.80q is not an address, a CIDR or user:<id>", text)
	} else if err != nil {
		return Subject{}, fmt.Errorf("subject %w", err)
	}
	return Subject{network: network}, nil
}

func trim(text string) string { return strings.TrimFunc(text, blocklist.IsBlank) }

// field returns the subject's field in Redis's hash of records. It differs from String only in that
// an id with spaces at its ends is not put in quotes.
func (s Subject) field() string {
	if quoted, ok := strings.CutPrefix(s.user, `user"`); ok {
		return "user:" + strings.TrimSuffix(quoted, `"`)
	}
	return s.String()
}

// parseField is the inverse of Subject.field. Unlike ParseSubject, it keeps the spaces around an id.
func parseField(field string) (Subject, error) {
	if id, ok := strings.CutPrefix(field, "user:"); ok && id != "" {
		return User(id), nil
	}
	return ParseSubject(field)
}

// compare puts networks in the order of their addresses, and then users.
func (s Subject) compare(other Subject) int {
	return cmp.Or(cmp.Compare(s.user, other.user), ipset.Compare(s.network, other.network))
}

// Network returns the subject's addresses. For a user it returns the zero Prefix, which is not valid.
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
