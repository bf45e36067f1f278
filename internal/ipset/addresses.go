package ipset

import "hash/maphash"

// addressSet is an open-addressing table of IPv4 addresses, a third full. Zero marks a free slot.
type addressSet []uint32

var addressSeed = maphash.MakeSeed()

func newAddressSet(addresses []uint32) addressSet {
	s := make(addressSet, 3*len(addresses)+1)
	for _, address := range addresses {
		s[s.slot(address)] = address
	}
	return s
}

// slot returns where the address is, or the free slot where it would go.
func (s addressSet) slot(address uint32) int {
	i := int(maphash.Comparable(addressSeed, address) >> 32 * uint64(len(s)) >> 32)
	for s[i] != 0 && s[i] != address {
		i++
		if i == len(s) {
			i = 0
		}
	}
	return i
}

func (s addressSet) has(address uint32) bool { return s[s.slot(address)] != 0 }
