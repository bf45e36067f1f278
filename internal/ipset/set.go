package ipset

import (
	"cmp"
	"encoding/binary"
	"errors"
	"iter"
	"math/big"
	"net/netip"
	"slices"
	"sort"

	"github.com/gaissmai/bart"
)

const (
	// chunkEntries is the most networks in one chunk.
	chunkEntries = 8192
	// largeTable is the number of IPv4 entries from which a table outgrows the processor's caches.
	largeTable = 20_000
)

var errCorrupt = errors.New("stored list is corrupt")

// Set is an immutable set of networks. It is safe for concurrent use.
type Set struct {
	chunks []string // the sorted entries, each as: the address's size in bytes, the address, the prefix length
	size   int

	// A lookup in a large table takes several trips to main memory. So single IPv4 addresses, the
	// bulk of large lists, are kept in a hash table, where a lookup takes one trip.
	singles addressSet
	table   bart.Lite // the other entries
	// touched has a bit for each IPv4 /24, which is set if an entry of table overlaps that /24. It
	// lets most misses skip the table. It is nil unless the table is large.
	touched *[1 << 18]uint64
}

// Compare orders canonical networks by address, and then from wide to narrow.
func Compare(a, b netip.Prefix) int {
	return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.Bits(), b.Bits()))
}

// NewSet returns the set of the networks, which must be canonical and may repeat. It sorts and
// overwrites the slice.
func NewSet(networks []netip.Prefix) *Set {
	slices.SortFunc(networks, Compare)
	s := &Set{}
	for part := range slices.Chunk(slices.Compact(networks), chunkEntries) {
		var chunk []byte
		for _, network := range part {
			chunk = append(chunk, byte(network.Addr().BitLen()/8))
			chunk, _ = network.AppendBinary(chunk) // never fails
		}
		s.chunks = append(s.chunks, string(chunk))
	}
	s.index()
	return s
}

// FromChunks rebuilds a set from what Chunks returned. It returns an error if a chunk cannot be decoded.
func FromChunks(chunks []string) (*Set, error) {
	for _, chunk := range chunks {
		if chunk == "" {
			return nil, errCorrupt
		}
		for chunk != "" {
			var network netip.Prefix
			network, chunk = cutEntry(chunk)
			if !network.IsValid() {
				return nil, errCorrupt
			}
		}
	}
	s := &Set{chunks: chunks}
	s.index()
	return s, nil
}

// cutEntry decodes the first entry of a chunk that is not empty. The network is not valid if the
// entry is corrupt.
func cutEntry(chunk string) (network netip.Prefix, rest string) {
	end := int(chunk[0]) + 2
	if end > len(chunk) {
		return netip.Prefix{}, ""
	}
	if err := network.UnmarshalBinary([]byte(chunk[1:end])); err != nil {
		return netip.Prefix{}, ""
	}
	return network, chunk[end:]
}

// isSingle reports whether a network belongs in Set.singles: it is one IPv4 address, other than 0.0.0.0.
func isSingle(network netip.Prefix) bool {
	return network.Bits() == 32 && network.Addr().Is4() && !network.Addr().IsUnspecified()
}

// index builds the size and the lookup tables from the chunks.
func (s *Set) index() {
	var singles []uint32
	for network := range s.All() {
		s.size++
		if isSingle(network) {
			singles = append(singles, number(network.Addr()))
		} else {
			s.table.Insert(network)
		}
	}
	s.singles = newAddressSet(singles)
	if s.table.Size4() < largeTable {
		return
	}
	s.touched = new([1 << 18]uint64)
	var next uint32 // entries are sorted, so blocks before this one are done
	for network := range s.All() {
		if network.Addr().Is4() && !isSingle(network) {
			first := number(network.Addr()) >> 8
			end := first + 1<<max(24-network.Bits(), 0)
			for next = max(next, first); next < end; next++ {
				s.touched[next/64] |= 1 << (next % 64)
			}
		}
	}
}

// number returns an IPv4 address as an integer.
func number(addr netip.Addr) uint32 {
	four := addr.As4()
	return binary.BigEndian.Uint32(four[:])
}

// Chunks returns the set's stored form, in pieces of at most 144 KiB.
func (s *Set) Chunks() []string { return s.chunks }

// Len counts the networks.
func (s *Set) Len() int { return s.size }

// All yields the networks in the order of Compare.
func (s *Set) All() iter.Seq[netip.Prefix] { return s.From(netip.Prefix{}) }

// From yields the networks in order, from the first that is not before start.
func (s *Set) From(start netip.Prefix) iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		// Start in the last chunk that does not begin after start. Only that chunk can have entries to skip.
		after := sort.Search(len(s.chunks), func(i int) bool {
			first, _ := cutEntry(s.chunks[i])
			return Compare(first, start) > 0
		})
		for i, chunk := range s.chunks[max(after-1, 0):] {
			for chunk != "" {
				var network netip.Prefix
				network, chunk = cutEntry(chunk)
				if i == 0 && Compare(network, start) < 0 {
					continue
				}
				if !yield(network) {
					return
				}
			}
		}
	}
}

// Has reports whether network is itself an entry.
func (s *Set) Has(network netip.Prefix) bool {
	entry, ok := s.Covering(network)
	return ok && entry == network
}

// Overlapping yields, in order, the entries that contain network and those that it contains.
func (s *Set) Overlapping(network netip.Prefix) iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for bits := range network.Bits() {
			if wider, _ := network.Addr().Prefix(bits); s.Has(wider) && !yield(wider) {
				return
			}
		}
		for entry := range s.From(network) {
			if !network.Contains(entry.Addr()) || !yield(entry) {
				return
			}
		}
	}
}

// Addresses counts the IPv4 and the IPv6 addresses that the entries cover. An address in several
// entries counts once.
func (s *Set) Addresses() (v4 int64, v6 *big.Int) {
	var outer netip.Prefix
	var v6ByLength [129]int64
	for network := range s.All() {
		if outer.Contains(network.Addr()) {
			continue
		}
		outer = network
		if network.Addr().Is4() {
			v4 += 1 << (32 - network.Bits())
		} else {
			v6ByLength[network.Bits()]++
		}
	}
	v6 = new(big.Int)
	for bits, count := range v6ByLength {
		v6.Add(v6, new(big.Int).Lsh(big.NewInt(count), uint(128-bits)))
	}
	return v4, v6
}

// Covering returns the narrowest entry that contains all of network, and reports whether there is one.
func (s *Set) Covering(network netip.Prefix) (netip.Prefix, bool) {
	if isSingle(network) && s.singles.has(number(network.Addr())) {
		return network, true
	}
	if s.touched != nil && network.Addr().Is4() {
		if block := number(network.Addr()) >> 8; s.touched[block/64]&(1<<(block%64)) == 0 {
			return netip.Prefix{}, false
		}
	}
	return s.table.LookupPrefixLPM(network)
}
