package blacklist

import (
	"fmt"
	"math/big"
	"net/netip"

	"go4.org/netipx"

	"github.com/ginshield/ginshield/internal/blocklist"
	"github.com/ginshield/ginshield/internal/ipset"
)

// ImportReport tells what an import did, or in a dry run what it would do.
type ImportReport struct {
	// Entries counts the distinct addresses and CIDRs. A range counts as the CIDRs that make it up.
	Entries int `json:"entries"`
	// Added and Removed count the entries that are new and gone, compared with the source's previous list.
	Added   int `json:"added"`
	Removed int `json:"removed"`

	// IPv4Addresses and IPv6Addresses count the addresses covered, each once.
	IPv4Addresses int64    `json:"ipv4_addresses"`
	IPv6Addresses *big.Int `json:"ipv6_addresses"`

	// Skipped names the lines that were taken for a title or a header.
	Skipped []string `json:"skipped,omitempty"`
	// Warnings names the trusted proxies, loopback and private ranges that the list covers and the allowlist does not.
	Warnings []string `json:"warnings,omitempty"`
}

// report describes the import of set under source. It must run before the import, to see the previous list.
func (b *Blacklist) report(source string, set *ipset.Set, titles []blocklist.Line) ImportReport {
	r := ImportReport{Entries: set.Len(), Added: set.Len(), Warnings: b.warningsAbout(set)}
	r.IPv4Addresses, r.IPv6Addresses = set.Addresses()
	if old := b.mirror.list(source).set; old != nil {
		for entry := range old.All() {
			if set.Has(entry) {
				r.Added--
			} else {
				r.Removed++
			}
		}
	}
	for _, title := range titles {
		r.Skipped = append(r.Skipped, title.String())
	}
	return r
}

// ownNetworks is one kind of the program's own addresses, such as its proxies, which are seldom
// meant to be banned.
type ownNetworks struct {
	name     string
	networks []netip.Prefix
}

// newOwnNetworks returns the proxies, loopback and the private ranges, each without the addresses
// that the allowlist protects.
func newOwnNetworks(proxies []netip.Prefix, allowed []netip.Prefix) []ownNetworks {
	parse := func(texts ...string) (networks []netip.Prefix) {
		for _, text := range texts {
			networks = append(networks, netip.MustParsePrefix(text))
		}
		return networks
	}
	all := []ownNetworks{
		{"a trusted proxy", proxies},
		{"loopback", parse("127.0.0.0/8", "::1/128")},
		{"private addresses", parse(
			"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16",
			"fc00::/7", "fe80::/10",
		)},
	}
	for i := range all {
		var builder netipx.IPSetBuilder
		for _, network := range all[i].networks {
			builder.AddPrefix(ipset.Canonical(network))
		}
		for _, network := range allowed {
			builder.RemovePrefix(network)
		}
		exposed, _ := builder.IPSet() // an invalid prefix is left out
		all[i].networks = exposed.Prefixes()
	}
	return all
}

// warningsAbout returns a warning for each kind of own network that set overlaps.
func (b *Blacklist) warningsAbout(set *ipset.Set) (warnings []string) {
	for _, own := range b.own {
		if entry, ok := own.firstIn(set); ok {
			warning := fmt.Sprintf("the list covers %s, as with its entry %s: put what must pass on the allowlist",
				own.name, ipset.Format(entry))
			warnings = append(warnings, warning)
		}
	}
	return warnings
}

// firstIn returns the first entry of set that overlaps one of the networks.
func (own ownNetworks) firstIn(set *ipset.Set) (netip.Prefix, bool) {
	for _, network := range own.networks {
		for entry := range set.Overlapping(network) {
			return entry, true
		}
	}
	return netip.Prefix{}, false
}
