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
	lastGuess  netipx.IPRange // the last range with entry.guessed

	// A number beside an address is mostly a score or a port, but in "198.51.100.0,24" it may be a
	// size. No single line can tell. So sized sums entry.sized over all lines, and a positive sum
	// refuses the list. firstSized is the first line whose number seemed to be a size, for the
	// error.
	sized      int
	firstSized Line
}

func (c *collector) isEmpty() bool { return len(c.Networks) == 0 }

func (c *collector) add(e entry, line Line) error {
	if e.guessed {
		// The ranges of a real table do not overlap. Pairs of addresses that do are more likely a
		// client and the address that reported it.
		if e.span != c.lastGuess && e.span.Overlaps(c.lastGuess) {
			return errSeveral
		}
		c.lastGuess = e.span
	}
	c.sized += e.sized
	if e.sized > 0 && c.firstSized.Number == 0 {
		c.firstSized = line
	}
	if isSingle(e.span) { // a shortcut: AppendPrefixes gives the same result
		c.Networks = append(c.Networks, ipset.Single(e.span.From()))
	} else {
		c.Networks = e.span.AppendPrefixes(c.Networks)
	}
	if len(c.Networks) > c.maxEntries {
		return ErrTooLarge
	}
	return nil
}

// finish returns the list, unless it has only titles, or its numbers seem to be the sizes of networks.
func (c *collector) finish() (List, error) {
	switch {
	case c.isEmpty() && len(c.Titles) > 0:
		return List{}, c.Titles[0].refuse(errors.New("no address is here or on any later line"))
	case c.sized > 0:
		return List{}, c.firstSized.refuse(errors.New(`the number may be the network's size: ` +
			`write a CIDR, or name a column of prefix lengths "bits"`))
	}
	return c.List, nil
}
