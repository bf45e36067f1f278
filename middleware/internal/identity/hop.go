package identity

import (
	"net/netip"
	"strings"
)

// nat64 is the prefix under which NAT64 translators embed IPv4 clients. Taken for IPv6 addresses, all those clients
// would share one /64.
var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// hopIn returns the address in one entry of a forwarding header, whose name is in its canonical spelling.
func hopIn(header, entry string) netip.Addr {
	switch header {
	case "Forwarded":
		entry = forwardedFor(entry)
	case "Cloudfront-Viewer-Address": // its value always ends in a port, and puts no brackets around IPv6
		entry, _ = cutLast(entry, ':')
	}
	return parseHop(entry)
}

// cutLast cuts at the last separator outside quotes. A quoted value, such as a
// host that the client chose, may hold separators and a "for" of its own.
func cutLast(text string, separator byte) (rest, last string) {
	quoted := false
	for i := len(text) - 1; i >= 0; i-- {
		if text[i] == '"' && !isEscaped(text, i) {
			quoted = !quoted
		} else if text[i] == separator && !quoted {
			return text[:i], strings.TrimSpace(text[i+1:])
		}
	}
	return "", strings.TrimSpace(text)
}

// isEscaped reports whether an odd number of backslashes comes before text[i].
func isEscaped(text string, i int) bool {
	backslashes := i - len(strings.TrimRight(text[:i], `\`))
	return backslashes%2 == 1
}

// forwardedFor returns the "for" parameter of one RFC 7239 element.
func forwardedFor(element string) string {
	for element != "" {
		var pair string
		element, pair = cutLast(element, ';')
		if name, value, _ := strings.Cut(pair, "="); strings.EqualFold(name, "for") {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

// parseHop reads an address with or without brackets, port or zone.
func parseHop(text string) netip.Addr {
	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		text, _, _ = strings.Cut(inner, "]")
	} else if colon := strings.IndexByte(text, ':'); colon >= 0 && colon == strings.LastIndexByte(text, ':') {
		text = text[:colon]
	}
	addr, _ := netip.ParseAddr(text) // the zero Addr tells the caller that text is not an address
	if addr.Is6() {
		addr = addr.Unmap().WithZone("")
		if nat64.Contains(addr) {
			raw := addr.As16()
			addr = netip.AddrFrom4([4]byte(raw[12:]))
		}
	}
	return addr
}
