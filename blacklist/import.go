package blacklist

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/blocklist"
	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// ErrTooLarge is returned by an import of more than 2,000,000 entries or 128 MiB.
var ErrTooLarge = errors.New("blacklist: nothing imported: the list is over 2,000,000 entries or 128 MiB")

// Every source adds a table to each check.
const maxSources = 32

var validSource = regexp.MustCompile(`^[\w.-]{1,64}$`)

// ImportOptions says how a list is imported.
type ImportOptions struct {
	// Source names the list, in up to 64 letters, digits and _.-
	Source string
	// DryRun reads the list and reports on it, but changes nothing.
	DryRun bool
}

// ImportList bans every entry of a list: addresses, networks and ranges, as plain
// text, CSV, JSON, nginx's deny directives or Tor's exit list. A line that is bad
// or could mean two things refuses the whole list, with an error that names it.
//
// The list replaces the last one imported under the same source and touches no
// other ban. A list without entries is refused, since it is more often a failed
// download than an intention: see RemoveSource. With ErrNotStored the report holds here.
func (b *Blacklist) ImportList(ctx context.Context, r io.Reader, opts ImportOptions) (ImportReport, error) {
	if err := checkSource(opts.Source); err != nil {
		return ImportReport{}, fmt.Errorf("blacklist: %w", err)
	}
	b.importing.Lock()
	defer b.importing.Unlock()
	parsed, err := blocklist.Parse(r)
	if errors.Is(err, blocklist.ErrTooLarge) {
		return ImportReport{}, ErrTooLarge
	}
	set := ipset.NewSet(parsed.Networks)
	err = cmp.Or(errors.Join(err, ctx.Err()), b.checkImport(opts.Source, set))
	if err != nil {
		return ImportReport{}, fmt.Errorf("blacklist: nothing imported: %w", err)
	}
	report := b.report(opts.Source, set, parsed.Titles)
	if opts.DryRun {
		return report, nil
	}
	return report, b.importSet(opts.Source, set)
}

// Import is ImportList for a caller who needs only the number of entries.
func (b *Blacklist) Import(ctx context.Context, source string, r io.Reader) (int, error) {
	report, err := b.ImportList(ctx, r, ImportOptions{Source: source})
	return report.Entries, err
}

func checkSource(source string) error {
	if !validSource.MatchString(source) {
		return fmt.Errorf("source %.80q: use 1 to 64 letters, digits and _.-", source)
	}
	return nil
}

// checkImport and importSet are called with b.importing held.
func (b *Blacklist) checkImport(source string, set *ipset.Set) error {
	if set.Len() == 0 {
		return errors.New("the list has no entries, only blank lines or comments")
	}
	others := slices.DeleteFunc(slices.Clone(b.mirror.allLists()), func(l list) bool { return l.source == source || l.set.Len() == 0 })
	if len(others) >= maxSources {
		return fmt.Errorf("source %q would be one more than %d", source, maxSources)
	}
	return nil
}

func (b *Blacklist) importSet(source string, set *ipset.Set) error {
	defer b.logImport(source, set)
	return b.replaceList(source, set)
}

// offerSet imports a download that there was no list to compare with. The fleet may
// have one all the same, if Redis is down or has just lost its data. So the version is
// not the time but the number of entries, and yields to any import and to a longer offer.
// The time, which tells the unbans before it from those after, goes in its id.
func (b *Blacklist) offerSet(source string, set *ipset.Set) {
	l := newList(source, fmt.Sprint(keytext.Random(), "@", time.Now().UnixMilli()), set)
	l.record.version = int64(set.Len())
	b.mirror.mergeList(l)
	b.syncer.behind.Store(true) // a reconcile stores it, unless Redis has a higher version
	b.logImport(source, set)
}

func (b *Blacklist) logImport(source string, set *ipset.Set) {
	b.log.Info("ginshield: list imported", "source", source, "entries", set.Len())
	for _, warning := range b.warningsAbout(set) {
		b.log.Warn("ginshield: "+warning, "source", source)
	}
}

func newList(source, id string, set *ipset.Set) list {
	return list{source: source, set: set, record: record{kind: imported, text: fmt.Sprint(id, " ", len(set.Chunks()))}}
}

func (b *Blacklist) replaceList(source string, set *ipset.Set) error {
	l := newList(source, keytext.Random(), set)
	l.record = l.record.after(b.mirror.list(source).record)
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
