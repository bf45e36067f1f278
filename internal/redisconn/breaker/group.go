package breaker

// Group is the breakers of the servers that one component needs. The empty
// Group, of a component that works in process, is always up.
type Group []*Breaker

// Health returns the trips so far, and whether every server answers now.
func (g Group) Health() (outages uint64, up bool) {
	up = true
	for _, b := range g {
		up = b.Up() && up
		outages += b.Outages()
	}
	return outages, up
}

// Close closes every breaker.
func (g Group) Close() {
	for _, b := range g {
		b.Close()
	}
}
