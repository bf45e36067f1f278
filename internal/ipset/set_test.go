package ipset

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"go4.org/netipx"
)

func networksOf(text string) (networks []netip.Prefix) {
	for word := range strings.FieldsSeq(text) {
		networks = append(networks, netip.MustParsePrefix(word))
	}
	return networks
}

func TestSetHoldsEachNetworkOnceByAddressAndThenFromWideToNarrow(t *testing.T) {
	set := NewSet(networksOf("::1/128 10.0.0.0/24 10.0.0.0/8 9.0.0.1/32 10.0.0.0/24"))
	want := networksOf("9.0.0.1/32 10.0.0.0/8 10.0.0.0/24 ::1/128")
	if got := slices.Collect(set.All()); !slices.Equal(got, want) || set.Len() != len(want) {
		t.Errorf("got %v, and a Len of %d", got, set.Len())
	}
}

func TestCoveringReturnsTheNarrowestEntry(t *testing.T) {
	set := NewSet(networksOf("0.0.0.0/32 10.0.0.0/8 10.1.0.0/16 10.1.0.1/32 2001:db8::/32"))
	const none = "invalid Prefix"
	for network, want := range map[string]string{
		"10.1.0.1/32":     "10.1.0.1/32",
		"10.1.0.2/32":     "10.1.0.0/16",
		"10.0.0.0/15":     "10.0.0.0/8",
		"10.0.0.0/7":      none, // it is only partly covered
		"11.0.0.1/32":     none,
		"0.0.0.0/32":      "0.0.0.0/32", // which the table of single addresses cannot hold
		"2001:db8::1/128": "2001:db8::/32",
	} {
		got, ok := set.Covering(netip.MustParsePrefix(network))
		if got.String() != want || ok != (want != none) {
			t.Errorf("%s: got %v, %v, want %s", network, got, ok, want)
		}
	}
}

func TestAddressInSeveralEntriesCountsOnce(t *testing.T) {
	v4, v6 := NewSet(networksOf("0.0.0.0/0 10.0.0.0/8 2001:db8::/64 2001:db8::1/128 ::1/128")).Addresses()
	if v4 != 1<<32 || v6.String() != "18446744073709551617" { // 2^64 + 1
		t.Errorf("got %d and %v", v4, v6)
	}
}

// Lists are stored in Redis in this form, so it must not change between releases.
func TestStoredForm(t *testing.T) {
	got := NewSet(networksOf("198.51.100.0/24 2001:db8::/32")).Chunks()
	want := "\x04\xc6\x33\x64\x00\x18" + "\x10\x20\x01\x0d\xb8" + strings.Repeat("\x00", 12) + "\x20"
	if !slices.Equal(got, []string{want}) {
		t.Errorf("got %q", got)
	}
}

func TestCorruptChunkIsRefused(t *testing.T) {
	const good = "\x04\xc6\x33\x64\x00\x18"
	for name, chunk := range map[string]string{
		"empty":                    "",
		"cut short":                good + good[:5],
		"an address of 3 bytes":    "\x03\xc6\x33\x64\x18",
		"an IPv4 network of a /33": "\x04\xc6\x33\x64\x00\x21",
	} {
		if _, err := FromChunks([]string{good, chunk}); !errors.Is(err, errCorrupt) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// model is a naive Set: a sorted slice that every query scans.
type model []netip.Prefix

func modelOrder(a, b netip.Prefix) int { return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits()) }

func newModel(networks []netip.Prefix) model {
	return slices.Compact(slices.SortedFunc(slices.Values(networks), modelOrder))
}

func (m model) where(keep func(entry netip.Prefix) bool) (entries []netip.Prefix) {
	for _, entry := range m {
		if keep(entry) {
			entries = append(entries, entry)
		}
	}
	return entries
}

func (m model) covering(network netip.Prefix) (narrowest netip.Prefix) {
	for _, entry := range m {
		contains := entry.Bits() <= network.Bits() && entry.Contains(network.Addr())
		if contains && entry.Bits() > narrowest.Bits() {
			narrowest = entry
		}
	}
	return narrowest
}

// addresses has netipx merge the entries, and adds up the sizes of the disjoint networks that result.
func (m model) addresses() (v4, v6 *big.Int) {
	var builder netipx.IPSetBuilder
	for _, entry := range m {
		builder.AddPrefix(entry)
	}
	merged, _ := builder.IPSet() // every entry is valid
	v4, v6 = new(big.Int), new(big.Int)
	for _, network := range merged.Prefixes() {
		sum := v6
		if network.Addr().Is4() {
			sum = v4
		}
		hostBits := network.Addr().BitLen() - network.Bits()
		sum.Add(sum, new(big.Int).Lsh(big.NewInt(1), uint(hostBits)))
	}
	return v4, v6
}

// randomNetwork draws from the first 2^spaceBits addresses of IPv4 or IPv6. A small space
// makes networks nest and repeat. A third are single addresses, and few are wide.
func randomNetwork(random *rand.Rand, spaceBits int) netip.Prefix {
	n := random.Uint32N(1 << spaceBits)
	addr := netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)})
	if random.IntN(8) == 0 {
		addr = netip.AddrFrom16([16]byte{12: byte(n >> 24), 13: byte(n >> 16), 14: byte(n >> 8), 15: byte(n)})
	}
	hostBits := 0
	if random.IntN(3) > 0 {
		hostBits = 1 + min(random.IntN(12), random.IntN(12))
	}
	return netip.PrefixFrom(addr, addr.BitLen()-hostBits).Masked()
}

// checkQueries compares every query about one network.
func checkQueries(t *testing.T, set *Set, m model, network netip.Prefix) {
	t.Helper()
	wantCovering := m.covering(network)
	got, ok := set.Covering(network)
	if ok != wantCovering.IsValid() || ok && got != wantCovering {
		t.Fatalf("Covering(%v) = %v, %v, want %v", network, got, ok, wantCovering)
	}
	if got := set.Has(network); got != slices.Contains(m, network) {
		t.Fatalf("Has(%v) = %v", network, got)
	}
	wantOverlapping := m.where(network.Overlaps)
	if got := slices.Collect(set.Overlapping(network)); !slices.Equal(got, wantOverlapping) {
		t.Fatalf("Overlapping(%v) = %v, want %v", network, got, wantOverlapping)
	}

	// Only the first few entries of From are compared, which also stops the iterator early.
	const few = 3
	before, _ := slices.BinarySearchFunc(m, network, modelOrder)
	wantFrom := m[before:min(before+few, len(m))]
	var from []netip.Prefix
	for entry := range set.From(network) {
		from = append(from, entry)
		if len(from) == few {
			break
		}
	}
	if !slices.Equal(from, wantFrom) {
		t.Fatalf("From(%v) starts with %v, want %v", network, from, wantFrom)
	}
}

func TestSetAgreesWithANaiveModel(t *testing.T) {
	for _, c := range []struct {
		entries, spaceBits, seeds int
		isLarge                   bool // the set has several chunks, and the bitmap of /24s
	}{
		{entries: 0, spaceBits: 8, seeds: 1},
		{entries: 5, spaceBits: 4, seeds: 30},
		{entries: 200, spaceBits: 14, seeds: 20},
		{entries: 2 * largeTable, spaceBits: 25, seeds: 1, isLarge: true},
	} {
		for seed := range uint64(c.seeds) {
			t.Run(fmt.Sprintf("%d entries, seed %d", c.entries, seed), func(t *testing.T) {
				random := rand.New(rand.NewPCG(seed, 0))
				networks := make([]netip.Prefix, c.entries)
				for i := range networks {
					networks[i] = randomNetwork(random, c.spaceBits)
				}
				m := newModel(networks)
				// The set goes through its stored form, as it does on its way to other instances.
				set, err := FromChunks(NewSet(networks).Chunks())
				if err != nil {
					t.Fatal(err)
				}
				if isLarge := len(set.chunks) > 1 && set.touched != nil; isLarge != c.isLarge {
					t.Fatalf("the set has %d chunks, and a bitmap: %v", len(set.chunks), set.touched != nil)
				}
				checkContents(t, set, m)
				for range 60 {
					checkQueries(t, set, m, randomNetwork(random, c.spaceBits))
				}
				for first := 0; first < len(m); first += chunkEntries { // the entries at the edges of chunks
					checkQueries(t, set, m, m[first])
					checkQueries(t, set, m, m[min(first+chunkEntries, len(m))-1])
				}
			})
		}
	}
}

// checkContents compares the entries and the counts, and looks up every entry and its last address.
func checkContents(t *testing.T, set *Set, m model) {
	t.Helper()
	if !slices.Equal(slices.Collect(set.All()), m) || set.Len() != len(m) {
		t.Fatalf("the set's %d entries differ from the model's %d", set.Len(), len(m))
	}
	v4, v6 := set.Addresses()
	wantV4, wantV6 := m.addresses()
	if v4 != wantV4.Int64() || v6.Cmp(wantV6) != 0 {
		t.Fatalf("Addresses() = %v, %v, want %v, %v", v4, v6, wantV4, wantV6)
	}
	for _, entry := range m {
		_, coversLast := set.Covering(Single(netipx.PrefixLastIP(entry)))
		if !set.Has(entry) || !coversLast {
			t.Fatalf("%v: Has is %v, and its last address is covered: %v", entry, set.Has(entry), coversLast)
		}
	}
}
