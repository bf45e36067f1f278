package blacklist

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// ErrTooLarge is returned by Import for more than 2,000,000 entries or 128 MiB.
var ErrTooLarge = errors.New("blacklist: nothing imported: the list is over 2,000,000 entries or 128 MiB")

// Every source adds a table to each check.
const maxSources = 32

var validSource = regexp.MustCompile(`^[\w.-]{1,64}$`)

// Import bans every address and CIDR in a list, one to a line, and returns how
// many different ones it holds. Text after # or ; and further columns are
// ignored. One bad line refuses the whole list, with an error that names it.
//
// The list replaces the last one imported under the same source and touches no
// other ban. A list without entries is refused, since it is more often a failed
// download than an intention: see RemoveSource.
func (b *Blacklist) Import(ctx context.Context, source string, r io.Reader) (int, error) {
	if !validSource.MatchString(source) {
		return 0, fmt.Errorf("blacklist: source %.80q: use 1 to 64 letters, digits and _.-", source)
	}
	b.importing.Lock()
	defer b.importing.Unlock()
	networks, err := ipset.Parse(r)
	if errors.Is(err, ipset.ErrTooLarge) {
		return 0, ErrTooLarge
	}
	if err = errors.Join(err, ctx.Err()); err != nil {
		return 0, fmt.Errorf("blacklist: nothing imported: %w", err)
	}
	if len(networks) == 0 {
		return 0, errors.New("blacklist: nothing imported: the list has no entries, only blank lines or comments")
	}
	others := slices.DeleteFunc(slices.Clone(b.mirror.allLists()), func(l list) bool { return l.source == source || l.set.Len() == 0 })
	if len(others) >= maxSources {
		return 0, fmt.Errorf("blacklist: source %q would be one more than %d", source, maxSources)
	}
	set := ipset.NewSet(networks)
	err = b.replaceList(source, set)
	b.log.Info("ginshield: list imported", "source", source, "entries", set.Len())
	return set.Len(), err
}

func (b *Blacklist) replaceList(source string, set *ipset.Set) error {
	previous := b.mirror.list(source).record
	l := list{source: source, set: set}
	l.record = record{kind: imported, text: fmt.Sprint(keytext.Random(), " ", len(set.Chunks()))}.after(previous)
	if set.Len() == 0 {
		l.record.until = time.Now().Add(tombstoneTTL).UnixMilli()
	}
	if b.syncer == nil {
		b.mirror.mergeList(l)
		return nil
	}
	return b.syncer.saveList(l)
}

// RemoveSource lifts the bans of one imported list.
func (b *Blacklist) RemoveSource(ctx context.Context, source string) error {
	b.importing.Lock()
	defer b.importing.Unlock()
	if b.mirror.list(source).set == nil {
		return fmt.Errorf("blacklist: no list was imported as %.80q", source)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	b.log.Info("ginshield: list removed", "source", source)
	return b.replaceList(source, ipset.NewSet(nil))
}

// Export writes the banned addresses and CIDRs of one source as a list that
// Import reads. The empty source stands for all bans. Users are left out.
func (b *Blacklist) Export(source string, w io.Writer) error {
	out := bufio.NewWriter(w)
	for ban := range b.All() {
		if ban.Subject.network.IsValid() && (source == "" || source == ban.Source) {
			if _, err := out.WriteString(ban.Subject.String() + "\n"); err != nil {
				return fmt.Errorf("blacklist: export: %w", err)
			}
		}
	}
	return out.Flush()
}
