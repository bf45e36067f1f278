package blocklist

import (
	"errors"
	"net/netip"
	"regexp"
	"strings"

	"go4.org/netipx"

	"github.com/ginshield/ginshield/internal/ipset"
)

// addressPattern matches what looks like an IPv4 or IPv6 address. It matches broken addresses too,
// so that they are refused and not passed over as remarks.
const addressPattern = `\d{1,3}\.\d{1,3}\.\d{1,3}\.\d+` +
	`|[[:xdigit:]:]*::[[:xdigit:]:.]*|([[:xdigit:]]+:){6,}[[:xdigit:]]*`

var (
	holdsAddress      = regexp.MustCompile(addressPattern)
	startsWithAddress = regexp.MustCompile(`^(` + addressPattern + `)`)
	startsWithDomain  = regexp.MustCompile(`^[\w.-]+\.[A-Za-z]{2}`)
	// spacedEntry matches an entry with spaces in it, such as "198.51.100.0 /24" and "198.51.100.0
	// - 198.51.100.255". It also matches "198.51.100.0 - 50", which is then refused.
	spacedEntry = regexp.MustCompile(`^([[:xdigit:].:]+)[\s\pZ]*(?:(/)|(?:[-–—]|to\s))[\s\pZ]*` +
		`([[:xdigit:]]*[.:][[:xdigit:].:]*|\d{1,4}|[[:xdigit:]]{4})([\s\pZ]|$)`)

	errNoAddress  = errors.New("it is not an address, a CIDR or a range")
	errAllows     = errors.New("it may name addresses to allow, and not to ban: take those out of the list")
	errPort       = errors.New("the address has a port, and a ban is for all ports: take it off")
	errShortRange = errors.New("it may be a range: write both of its ends in full, the lower first")
)

// likeAddress reports whether a cell starts with what looks like an address, valid or not. It is
// false for a host's name that is made from its address, such as 1.0.0.10.static.example.
func likeAddress(cell string) bool {
	if !strings.ContainsAny(cell, ".:") { // this check and the next are shortcuts that spare the patterns
		return false
	}
	if _, err := netip.ParseAddr(cell); err == nil {
		return true
	}
	return startsWithAddress.MatchString(cell) && !startsWithDomain.MatchString(cell)
}

// wordsOf splits a cell into words, of which the first is the entry. It joins the parts of an entry
// that has spaces in it.
func wordsOf(cell string) []string {
	if parts := spacedEntry.FindStringSubmatchIndex(cell); parts != nil {
		joint := "-"
		if parts[4] >= 0 {
			joint = "/"
		}
		cell = cell[:parts[3]] + joint + cell[parts[6]:]
	}
	return strings.FieldsFunc(cell, isPadding)
}

// parseSpan reads an address, a network, or two addresses with a dash between them.
func parseSpan(text string) (netipx.IPRange, error) {
	first, last, isRange := strings.Cut(text, "-")
	if !isRange {
		network, err := ipset.ParseNetwork(text)
		if errors.Is(err, ipset.ErrNotNetwork) {
			_, err = netip.ParseAddrPort(text)
			if err == nil {
				return netipx.IPRange{}, errPort
			}
			err = errNoAddress
		}
		return netipx.RangeOfPrefix(network), err
	}
	from, ok := ipset.ParseAddr(strings.TrimSpace(first))
	to, _ := ipset.ParseAddr(strings.TrimSpace(last))
	span := netipx.IPRangeFrom(from, to)
	switch {
	case !ok:
		return span, errNoAddress
	case !span.IsValid():
		return span, errShortRange
	}
	return span, nil
}

func isSingle(span netipx.IPRange) bool { return span.From() == span.To() }

// isRound reports whether an address ends in a zero byte, and so is more likely the start of a
// network than a client's.
func isRound(addr netip.Addr) bool { return addr.As16()[15] == 0 }

// isBlock reports whether two addresses are surely a range's ends and not two entries: they bound
// exactly one CIDR, or the first ends in the byte 0 and the second in 255.
func isBlock(span netipx.IPRange) bool {
	_, isPrefix := span.Prefix()
	return isPrefix || span.IsValid() && isRound(span.From()) && span.To().As16()[15] == 255
}

// isNarrow reports whether two addresses share a /16, or in IPv6 a /48, and so may well be a range's ends.
func isNarrow(span netipx.IPRange) bool {
	near, _ := span.From().Prefix(min(span.From().BitLen()/2, 48))
	return span.IsValid() && near.Contains(span.To())
}

// isLikelyRange reports whether two addresses are probably a range's ends: isNarrow accepts them,
// or one end is round and they share a /8, or in IPv6 a /32.
func isLikelyRange(span netipx.IPRange) bool {
	wide, _ := span.From().Prefix(span.From().BitLen() / 4)
	hasRoundEnd := isRound(span.From()) || isRound(span.To().Next())
	return isNarrow(span) || span.IsValid() && hasRoundEnd && wide.Contains(span.To())
}

// isMask reports whether mask, an address beside addr, is its netmask. named is true if the header
// says so. Otherwise mask must be a netmask from 255.0.0.0 up, where no client has its address.
func isMask(addr, mask netip.Addr, named bool) bool {
	length := ipset.MaskLength(mask)
	if length == 32 && !named {
		return addr.Is4() && addr.As4()[0] < 224 // or else it is a range up to the last address
	}
	return length >= 8 || named
}
