package ipset

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
)

func TestParseNetworkReturnsTheCanonicalForm(t *testing.T) {
	for _, c := range []struct{ name, text, want string }{
		{"an address is a network of one", "192.0.2.1", "192.0.2.1/32"},
		{"an IPv6 address too", "2001:DB8:0::1", "2001:db8::1/128"},
		{"a zone is dropped", "fe80::1%eth0", "fe80::1/128"},
		{"a mapped address becomes IPv4", "::ffff:192.0.2.1", "192.0.2.1/32"},
		{"a mapped network's length counts 128 bits", "::ffff:192.0.2.0/120", "192.0.2.0/24"},
		{"padded numbers are decimal", "010.010.000.001", "10.10.0.1/32"},
		{"host bits are cleared", "198.51.100.77/24", "198.51.100.0/24"},
		{"they are cleared in a /8", "10.1.2.3/8", "10.0.0.0/8"},
		{"a netmask is a length", "198.51.100.0/255.255.254.0", "198.51.100.0/23"},
		{"spaces may surround the parts", " 198.51.100.0 / 24 ", "198.51.100.0/24"},
		{"a very wide network has no host bits", "224.0.0.0/3", "224.0.0.0/3"},
		{"everything", "::/0", "::/0"},
	} {
		got, err := ParseNetwork(c.text)
		if err != nil || got != netip.MustParsePrefix(c.want) {
			t.Errorf("%s: %q gave %v, %v, want %s", c.name, c.text, got, err, c.want)
		}
	}
}

func TestParseNetworkRefusesOtherText(t *testing.T) {
	for _, text := range []string{
		"", "example.com", "192.0.2", "192.0.2.256", "192.0.2.1:80", "fe80::1%eth0 and more",
		"192.0.2.0/", "192.0.2.0/33", "192.0.2.0/-1", "2001:db8::/129",
		"192.0.2.0/255.0.255.0", "192.0.2.0/0.0.0.255", "192.0.2.0/0.0.0.0",
	} {
		if got, err := ParseNetwork(text); !errors.Is(err, ErrNotNetwork) {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
}

func TestIPv4LengthAfterAnIPv6AddressIsRefused(t *testing.T) {
	for text, cause := range map[string]string{
		"2001:db8::1/255.255.255.0":      "IPv4 netmask",
		"::ffff:192.0.2.0/255.255.255.0": "IPv4 netmask",
		"::ffff:192.0.2.0/24":            "write the address as 192.0.2.0",
	} {
		if got, err := ParseNetwork(text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
}

func TestVeryWideNetworkWithHostBitsIsTakenToBeCutShort(t *testing.T) {
	for text, suggestion := range map[string]string{
		"192.0.2.77/2":   "192.0.0.0/2",
		"10.1.2.3/7":     "10.0.0.0/7",
		"2001:db8::1/15": "2000::/15",
	} {
		_, err := ParseNetwork(text)
		if err == nil || errors.Is(err, ErrNotNetwork) || !strings.Contains(err.Error(), suggestion) {
			t.Errorf("%q gave %v, want an error that suggests %s", text, err, suggestion)
		}
	}
}

func TestVeryWideIsWiderThanSlash8OrSlash16(t *testing.T) {
	for text, want := range map[string]bool{
		"10.0.0.0/7": true, "10.0.0.0/8": false, "2000::/15": true, "2001::/16": false,
	} {
		if got := IsVeryWide(netip.MustParsePrefix(text)); got != want {
			t.Errorf("%s: got %v", text, got)
		}
	}
	if IsVeryWide(netip.Prefix{}) {
		t.Error("the zero Prefix is very wide")
	}
}

func TestMaskLength(t *testing.T) {
	for mask, want := range map[string]int{
		"128.0.0.0": 1, "255.255.255.0": 24, "255.255.255.255": 32,
		"0.0.0.0": -1, "0.0.0.255": -1, "255.0.255.0": -1, "ffff::": -1,
	} {
		if got := MaskLength(netip.MustParseAddr(mask)); got != want {
			t.Errorf("%s: got %d, want %d", mask, got, want)
		}
	}
}

func TestFormatLeavesOutTheLengthOfASingleAddress(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1/32":    "192.0.2.1",
		"2001:db8::1/128": "2001:db8::1",
		"192.0.2.0/31":    "192.0.2.0/31",
		"2001:db8::/32":   "2001:db8::/32",
	} {
		if got := Format(netip.MustParsePrefix(text)); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}
