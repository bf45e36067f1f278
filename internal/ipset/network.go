// Package ipset reads addresses, CIDRs and blocklists, and holds a list as
// an immutable set.
package ipset

import (
	"fmt"
	"net/netip"
	"strings"
)

// ParseNetwork reads an address or a CIDR, and returns it in canonical form.
func ParseNetwork(text string) (netip.Prefix, error) {
	if strings.Contains(text, "/") {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			return Canonical(prefix), nil
		}
	} else if addr, err := netip.ParseAddr(text); err == nil {
		return Single(addr), nil
	}
	return netip.Prefix{}, fmt.Errorf("%.80q is not an address or a CIDR", text)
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

// Format writes a single address without its length.
func Format(prefix netip.Prefix) string {
	if prefix.IsSingleIP() {
		return prefix.Addr().String()
	}
	return prefix.String()
}
