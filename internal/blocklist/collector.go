package blocklist

import (
	"errors"

	"go4.org/netipx"

	"github.com/ginshield/ginshield/internal/ipset"
)

// collector gathers a list's entries, and makes the checks that need more than one of them.
type collector struct {
	List
	maxEntries int
	lastGuess  netipx.IPRange

	// A number beside an address is mostly a score or a port, but in "198.51.100.0,24" it may be a size.
	// No one line can tell, so sized sums entry.sized over all, and firstSized is the first that seemed so.
	sized      int
	firstSized Line
}

func (c *collector) isEmpty() bool { return len(c.Networks) == 0 }

func (c *collector) add(e entry, line Line) error {
	if e.guessed {
		// A table's ranges lie apart. Pairs that overlap are more likely clients and who reported them.
		if e.span != c.lastGuess && e.span.Overlaps(c.lastGuess) {
			return errSeveral
		}
		c.lastGuess = e.span
	}
	c.sized += e.sized
	if e.sized > 0 && c.firstSized.Number == 0 {
		c.firstSized = line
	}
	if isSingle(e.span) { // only quicker
		c.Networks = append(c.Networks, ipset.Single(e.span.From()))
	} else {
		c.Networks = e.span.AppendPrefixes(c.Networks)
	}
	if len(c.Networks) > c.maxEntries {
		return ErrTooLarge
	}
	return nil
}

func (c *collector) finish() (List, error) {
	switch {
	case c.isEmpty() && len(c.Titles) > 0:
		return List{}, c.Titles[0].refuse(errors.New("no address is here or on any later line"))
	case c.sized > 0:
		return List{}, c.firstSized.refuse(errors.New(`the number may be the network's size: write a CIDR, or name a column of prefix lengths "bits"`))
	}
	return c.List, nil
}
