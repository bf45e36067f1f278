package blacklist

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"
)

// Kind is where a ban comes from.
type Kind string

// The kinds of bans.
const (
	Manual    Kind = "manual"
	Automatic Kind = "automatic"
	Imported  Kind = "imported"
)

// Query selects bans. A ban must match every field that is set.
type Query struct {
	// Subject finds a user's ban, or the bans that overlap an address or a network. So a single
	// address also finds the banned networks and the lists' entries that contain it.
	Subject Subject
	// Reason finds the bans whose reason contains it, ignoring case. For an
	// imported ban it is matched against the list's source.
	Reason string
	// Kind finds the bans of one kind.
	Kind Kind

	// Limit is the most bans on a page. Default: 100.
	Limit int
	// Cursor is the previous page's Page.Next. Default: the first page.
	Cursor string
}

// Page is some of the bans that match a Query, in the order of All.
type Page struct {
	Bans []Ban `json:"bans"`
	// Total counts the bans on all pages.
	Total int `json:"total"`
	// Next is the Query.Cursor that gets the next page. It is empty on the last page.
	Next string `json:"next,omitempty"`
	// Allowlisted is true if the query's subject is on the allowlist, so that no ban applies to it.
	Allowlisted bool `json:"allowlisted,omitempty"`
}

// All yields the bans in force in a stable order: manual and automatic bans by subject, and then
// the entries of each imported list, by source.
func (b *Blacklist) All() iter.Seq[Ban] {
	return func(yield func(Ban) bool) { b.mirror.match(Query{}).after(cursor{})(yield) }
}

// Search returns one page of the bans that match q. A cursor names the last ban of its page. So
// paging returns each ban that stays in force meanwhile exactly once, even if other bans change or
// different instances answer.
func (b *Blacklist) Search(q Query) (Page, error) {
	start, ok := parseCursor(q.Cursor)
	q.Kind = Kind(strings.ToLower(strings.TrimSpace(string(q.Kind))))
	switch {
	case !ok:
		return Page{}, fmt.Errorf("blacklist: cursor %.40q did not come from a search", q.Cursor)
	case q.Limit < 0:
		return Page{}, fmt.Errorf("blacklist: limit %d must not be negative", q.Limit)
	case !slices.Contains([]Kind{"", Manual, Automatic, Imported}, q.Kind):
		return Page{}, fmt.Errorf("blacklist: kind %.40q is not manual, automatic or imported", q.Kind)
	}
	found := b.mirror.match(q)
	page := Page{Bans: []Ban{}, Total: found.count(), Allowlisted: b.allowed(q.Subject)}
	for ban := range found.after(start) {
		if len(page.Bans) == cmp.Or(q.Limit, 100) {
			page.Next = cursorAfter(page.Bans[len(page.Bans)-1])
			break
		}
		page.Bans = append(page.Bans, ban)
	}
	return page, nil
}

// cursor is the ban that a page starts after.
type cursor struct {
	source  string
	subject Subject
}

// cursorAfter encodes the cursor of a page that ends with ban. The first word is the format's version.
func cursorAfter(ban Ban) string {
	return base64.RawURLEncoding.EncodeToString([]byte("1 " + ban.Source + " " + ban.Subject.String()))
}

func parseCursor(text string) (c cursor, ok bool) {
	if text == "" {
		return c, true
	}
	decoded, err := base64.RawURLEncoding.DecodeString(text)
	parts := strings.SplitN(string(decoded), " ", 3)
	if err != nil || len(parts) != 3 || parts[0] != "1" {
		return c, false
	}
	c.source = parts[1]
	c.subject, err = ParseSubject(parts[2])
	return c, err == nil
}

// matches is the bans that match a query. The entries of lists are not copied, but read from each
// list as they are needed.
type matches struct {
	singles []Ban // the manual and automatic bans, sorted by subject
	lists   []list
	within  netip.Prefix            // the query's addresses, if it has any
	masked  []map[netip.Prefix]bool // for each list, the entries that were taken off it
}

func (m *mirror) match(q Query) matches {
	reason := strings.ToLower(strings.TrimSpace(q.Reason))
	hasReason := func(text string) bool { return reason == "" || strings.Contains(strings.ToLower(text), reason) }
	hasKind := func(kind Kind) bool { return q.Kind == "" || q.Kind == kind }
	singles, lists := m.bansOn(q.Subject)
	found := matches{within: q.Subject.network}
	found.singles = slices.DeleteFunc(singles, func(ban Ban) bool {
		return !hasKind(ban.kind()) || !hasReason(ban.Reason)
	})
	slices.SortFunc(found.singles, func(a, b Ban) int { return a.Subject.compare(b.Subject) })
	for _, l := range lists {
		if q.Subject.user == "" && hasKind(Imported) && hasReason(l.source) {
			found.lists = append(found.lists, l)
			found.masked = append(found.masked, m.maskedIn(l))
		}
	}
	return found
}

// kind returns the Kind of a ban that is not from an imported list.
func (ban Ban) kind() Kind {
	if ban.Automatic {
		return Automatic
	}
	return Manual
}

func (found matches) count() int {
	total := len(found.singles)
	for i, l := range found.lists {
		if !found.within.IsValid() {
			total += l.set.Len() - len(found.masked[i])
			continue
		}
		for entry := range l.set.Overlapping(found.within) {
			if !found.masked[i][entry] {
				total++
			}
		}
	}
	return total
}

// after yields, in order, the matching bans that come after the cursor.
func (found matches) after(c cursor) iter.Seq[Ban] {
	isAfter := func(ban Ban) bool {
		return cmp.Or(cmp.Compare(ban.Source, c.source), ban.Subject.compare(c.subject)) > 0
	}
	return func(yield func(Ban) bool) {
		for _, ban := range found.singles {
			if isAfter(ban) && !yield(ban) {
				return
			}
		}
		for i, l := range found.lists {
			entries := l.set.All()
			switch {
			case l.source < c.source:
				continue
			case found.within.IsValid():
				entries = l.set.Overlapping(found.within)
			case l.source == c.source:
				entries = l.set.From(c.subject.network)
			}
			for entry := range entries {
				ban := l.ban(Subject{network: entry})
				if !isAfter(ban) || found.masked[i][entry] {
					continue
				}
				if !yield(ban) {
					return
				}
			}
		}
	}
}
