// Package ipset reads addresses and CIDRs, and holds a list of them as an immutable set.
//
// Every network is kept in canonical form: without host bits, a zone or an IPv4 mapping, so that
// equal networks compare equal. network.go parses text into that form. A Set, in set.go, keeps its
// networks sorted in chunks of bytes, which are also its stored form in Redis, and builds an index
// over them for lookups.
package ipset

import (
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// ErrNotNetwork is wrapped by ParseNetwork's error for a text that does not have the form of an
// address or a CIDR.
var ErrNotNetwork = errors.New("is not an address or a CIDR")

var paddedIPv4 = regexp.MustCompile(`^0{0,2}(\d+)\.0{0,2}(\d+)\.0{0,2}(\d+)\.0{0,2}(\d+)$`)

// ParseAddr reads an address, and drops its zone and IPv4 mapping. Numbers
// that are padded with zeros are decimal, never octal.
func ParseAddr(text string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		addr, err = netip.ParseAddr(paddedIPv4.ReplaceAllString(text, "$1.$2.$3.$4"))
	}
	return addr.Unmap().WithZone(""), err == nil && !strings.ContainsFunc(addr.Zone(), unicode.IsSpace)
}

// ParseNetwork reads an address, alone or with a slash and a length or a netmask.
// It returns the network in canonical form.
//
// Bits past the length are cleared, so 198.51.100.77/24 is 198.51.100.0/24. In a very wide
// network they are refused, since 192.0.2.77/2 is more likely a /24 that was cut short.
func ParseNetwork(text string) (netip.Prefix, error) {
	host, length, hasLength := strings.Cut(text, "/")
	host = strings.TrimSpace(host)
	addr, ok := ParseAddr(host)
	if ok && !hasLength {
		return Single(addr), nil
	}
	isIPv6Text := strings.Contains(host, ":")
	if addr.Is4() && isIPv6Text {
		addr = netip.AddrFrom16(addr.As16()) // the length of an IPv4-mapped network counts all 128 bits
	}
	prefix := netip.PrefixFrom(addr, parseLength(strings.TrimSpace(length)))
	switch {
	case !ok || !prefix.IsValid():
		return netip.Prefix{}, fmt.Errorf("%.80q %w", text, ErrNotNetwork)
	case isIPv6Text && strings.Contains(length, "."):
		return netip.Prefix{}, fmt.Errorf("%.80q has an IPv4 netmask after an IPv6 address", text)
	case addr.Is4In6() && prefix.Bits() < 96:
		return netip.Prefix{}, fmt.Errorf("%.80q would be the IPv6 network %v: write the address as %v",
			text, prefix.Masked(), addr.Unmap())
	case prefix != prefix.Masked() && IsVeryWide(prefix):
		return netip.Prefix{}, fmt.Errorf("%.80q may have been cut short: if all of %v is meant, write that",
			text, prefix.Masked())
	}
	return Canonical(prefix), nil
}

// IsVeryWide reports whether a network is wider than /8, or /16 for IPv6.
func IsVeryWide(network netip.Prefix) bool {
	return network.IsValid() && network.Bits() < min(network.Addr().BitLen()/4, 16)
}

// parseLength returns the prefix length that text gives, as a number or as a netmask, or -1 if it is neither.
func parseLength(text string) int {
	if length, err := strconv.ParseUint(text, 10, 8); err == nil {
		return int(length)
	}
	mask, _ := ParseAddr(text)
	return MaskLength(mask)
}

// MaskLength returns the prefix length of an IPv4 netmask, or -1 for any other address. It also
// returns -1 for 0.0.0.0, which is ambiguous: in a router's inverted masks it means one address.
func MaskLength(mask netip.Addr) int {
	if !mask.Is4() || mask.IsUnspecified() {
		return -1
	}
	ones := bits.OnesCount32(number(mask))
	if ones != bits.LeadingZeros32(^number(mask)) {
		return -1
	}
	return ones
}

// Single returns the network that holds only addr, without its zone or IPv4 mapping.
func Single(addr netip.Addr) netip.Prefix {
	addr = addr.Unmap()
	return netip.PrefixFrom(addr, addr.BitLen())
}

// Canonical clears the host bits, and turns an IPv4-mapped network into IPv4.
func Canonical(prefix netip.Prefix) netip.Prefix {
	if prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	return prefix.Masked()
}

// Format returns a network in CIDR notation, or just the address if the network has only one.
func Format(prefix netip.Prefix) string {
	if prefix.IsSingleIP() {
		return prefix.Addr().String()
	}
	return prefix.String()
}
