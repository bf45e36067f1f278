package breaker

// Group is the breakers of the servers that one component needs. The empty
// Group, of a component that works in process, is always up.
type Group []*Breaker

// Health returns the outages so far, and whether requests may go to every server now.
func (g Group) Health() (outages uint64, up bool) { return g.all((*Breaker).Up) }

// Reach returns the outages so far, and whether background work may go to every server now. Unlike
// Health, it accepts a slow server.
func (g Group) Reach() (outages uint64, reachable bool) { return g.all((*Breaker).Reachable) }

func (g Group) all(holds func(*Breaker) bool) (outages uint64, all bool) {
	all = true
	for _, b := range g {
		all = holds(b) && all
		outages += b.Outages()
	}
	return outages, all
}

// Status returns the status of all the servers together.
func (g Group) Status() (sum Status) {
	for _, b := range g {
		sum = sum.Add(b.Status())
	}
	return sum
}

// Close closes every breaker.
func (g Group) Close() {
	for _, b := range g {
		b.Close()
	}
}
