package ipset

import "hash/maphash"

// addressSet is an open-addressing hash table of IPv4 addresses, a third full. Zero marks a free
// slot, so it cannot hold 0.0.0.0.
type addressSet []uint32

var addressSeed = maphash.MakeSeed()

func newAddressSet(addresses []uint32) addressSet {
	s := make(addressSet, 3*len(addresses)+1)
	for _, address := range addresses {
		s[s.slot(address)] = address
	}
	return s
}

// slot returns the index that holds the address, or that of the free slot where it would go.
func (s addressSet) slot(address uint32) int {
	hash := maphash.Comparable(addressSeed, address) >> 32
	i := int(hash * uint64(len(s)) >> 32) // scales the 32-bit hash to the table's length, without a division
	for s[i] != 0 && s[i] != address {
		i++
		if i == len(s) {
			i = 0
		}
	}
	return i
}

func (s addressSet) has(address uint32) bool { return s[s.slot(address)] != 0 }
