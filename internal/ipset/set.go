package ipset

import (
	"cmp"
	"encoding/binary"
	"errors"
	"iter"
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"
)

const (
	chunkEntries = 8192
	// A table of more entries than this outgrows the processor's caches.
	largeTable = 20_000
)

// Set is an immutable set of networks. It is safe for concurrent use.
type Set struct {
	chunks []string // sorted entries: a length byte, the address, the prefix length
	size   int

	// In a large table a lookup takes several trips to main memory. So single
	// IPv4 addresses, the bulk of large lists, are kept where it takes one.
	singles addressSet
	table   bart.Lite // the other entries
	// touched has a bit for each IPv4 /24 that a large table overlaps.
	touched *[1 << 18]uint64
}

// Compare orders canonical networks by address, and then from wide to narrow.
func Compare(a, b netip.Prefix) int {
	return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.Bits(), b.Bits()))
}

// NewSet builds a set of canonical networks. It reorders the slice.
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

// FromChunks rebuilds a set from what Chunks returned.
func FromChunks(chunks []string) (*Set, error) {
	for _, chunk := range chunks {
		for chunk != "" {
			var network netip.Prefix
			if network, chunk = cutEntry(chunk); !network.IsValid() {
				return nil, errors.New("stored list is corrupt")
			}
		}
	}
	s := &Set{chunks: chunks}
	s.index()
	return s, nil
}

func cutEntry(chunk string) (network netip.Prefix, rest string) {
	end := int(chunk[0]) + 2
	if end > len(chunk) || network.UnmarshalBinary([]byte(chunk[1:end])) != nil {
		return netip.Prefix{}, ""
	}
	return network, chunk[end:]
}

func isSingle(network netip.Prefix) bool {
	return network.Bits() == 32 && network.Addr().Is4() && !network.Addr().IsUnspecified()
}

func (s *Set) index() {
	var singles []uint32
	for network := range s.All() {
		if s.size++; isSingle(network) {
			singles = append(singles, number(network.Addr()))
		} else {
			s.table.Insert(network)
		}
	}
	if s.singles = newAddressSet(singles); s.table.Size4() < largeTable {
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

func number(addr netip.Addr) uint32 {
	four := addr.As4()
	return binary.BigEndian.Uint32(four[:])
}

// Chunks returns the set's stored form, in pieces of at most 144 KiB.
func (s *Set) Chunks() []string { return s.chunks }

// Len counts the networks.
func (s *Set) Len() int { return s.size }

// All yields the networks in order.
func (s *Set) All() iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for _, chunk := range s.chunks {
			for chunk != "" {
				var network netip.Prefix
				if network, chunk = cutEntry(chunk); !yield(network) {
					return
				}
			}
		}
	}
}

// Covering returns the narrowest entry that contains network.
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
