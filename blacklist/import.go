package blacklist

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"time"

	"github.com/ginshield/ginshield/internal/blocklist"
	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// ErrTooLarge is returned by an import of more than 2,000,000 entries or 128 MiB.
var ErrTooLarge = errors.New("blacklist: nothing imported: the list is over 2,000,000 entries or 128 MiB")

// maxSources bounds the imported lists, because each list adds a lookup to every check.
const maxSources = 32

var validSource = regexp.MustCompile(`^[\w.-]{1,64}$`)

// ImportOptions says how a list is imported.
type ImportOptions struct {
	// Source names the list, in up to 64 letters, digits and _.-
	Source string
	// DryRun reads the list and reports on it, but changes nothing.
	DryRun bool
}

// ImportList bans every entry of a list: addresses, networks and ranges, as plain text, CSV, JSON,
// nginx's deny directives or Tor's exit list. If a line is bad or could mean two things, nothing is
// imported, and the error names that line.
//
// The list replaces the last one imported under the same source, and touches no other ban. A list
// without entries is refused, since it is more often a failed download than an intention; use
// RemoveSource to empty a source.
//
// If the error is ErrNotStored, the report is valid, and the list is in force on this instance only.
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

// checkImport refuses an empty list, and a source too many. The caller holds b.importing.
func (b *Blacklist) checkImport(source string, set *ipset.Set) error {
	if set.Len() == 0 {
		return errors.New("the list has no entries, only blank lines or comments")
	}
	others := 0
	for _, l := range b.mirror.allLists() {
		if l.source != source && l.set.Len() > 0 {
			others++
		}
	}
	if others >= maxSources {
		return fmt.Errorf("source %q would be one more than %d", source, maxSources)
	}
	return nil
}

// importSet makes set the source's list, and logs the import. The caller holds b.importing.
func (b *Blacklist) importSet(source string, set *ipset.Set) error {
	defer b.logImport(source, set)
	return b.replaceList(source, set)
}

// offerSet imports a subscription's download when this instance has no earlier list to check it
// against for shrinking. The fleet may have a list all the same, if Redis is down or has just lost
// its data, and an unchecked download must not replace that list.
//
// So the record's version is the number of entries instead of the time: it yields to any ordinary
// import, and to an offer with more entries. The time is still needed to tell earlier unbans from
// later ones, and goes at the end of the list's id.
func (b *Blacklist) offerSet(source string, set *ipset.Set) {
	l := newList(source, fmt.Sprint(keytext.Random(), "@", time.Now().UnixMilli()), set)
	l.record.version = int64(set.Len())
	b.mirror.mergeList(l)
	b.syncer.reconcileDue.Store(true) // a reconcile stores it, unless Redis has a higher version
	b.logImport(source, set)
}

func (b *Blacklist) logImport(source string, set *ipset.Set) {
	b.log.Info("ginshield: list imported", "source", source, "entries", set.Len())
	for _, warning := range b.warningsAbout(set) {
		b.log.Warn("ginshield: "+warning, "source", source)
	}
}

// newList returns a list whose record has no version yet. The id names its chunks in Redis.
func newList(source, id string, set *ipset.Set) list {
	text := fmt.Sprint(id, " ", len(set.Chunks()))
	return list{source: source, set: set, record: record{kind: imported, text: text}}
}

// replaceList makes set the source's list, in the mirror and in Redis. An empty set removes the
// source: its record serves as a tombstone, and expires like one.
func (b *Blacklist) replaceList(source string, set *ipset.Set) error {
	l := newList(source, keytext.Random(), set)
	l.record = l.record.stampedAfter(b.mirror.list(source).record)
	if set.Len() == 0 {
		l.record.until = time.Now().Add(tombstoneTTL).UnixMilli()
	}
	if b.syncer == nil {
		b.mirror.mergeList(l)
		return nil
	}
	return b.syncer.saveList(l)
}

// RemoveSource lifts the bans of the list that was imported under source. It returns an error if
// the source is unknown.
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
