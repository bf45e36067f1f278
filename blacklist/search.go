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
	// Subject finds a user's ban, or the bans that share an address with it.
	// So an address finds the networks and the lists' entries that hold it.
	Subject Subject
	// Reason is a part of the reason, or of an imported list's source, in any case.
	Reason string
	Kind   Kind

	// Limit is the most bans on a page. Default: 100.
	Limit int
	// Cursor is the Next of the page before. Default: the first page.
	Cursor string
}

// Page is some of the bans that match a Query, in the order of All.
type Page struct {
	Bans []Ban `json:"bans"`
	// Total counts the bans on all pages.
	Total int `json:"total"`
	// Next is empty on the last page.
	Next string `json:"next,omitempty"`
	// Allowlisted is true if the query's subject passes in spite of any ban.
	Allowlisted bool `json:"allowlisted,omitempty"`
}

// All yields the bans in force in a stable order: single bans by subject, then
// each imported list.
func (b *Blacklist) All() iter.Seq[Ban] {
	return func(yield func(Ban) bool) { b.mirror.match(Query{}).after(cursor{})(yield) }
}

// Search returns a page of bans. A cursor names the last ban of its page, so paging
// gives every ban that stands throughout exactly once, whichever instances answer.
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

// matches is the bans that match a query. A list's entries are not copied, but read as needed.
type matches struct {
	singles []Ban // sorted
	lists   []list
	within  netip.Prefix            // the query's addresses, if it has any
	masked  []map[netip.Prefix]bool // for each list, the entries that were taken off it
}

func (m *mirror) match(q Query) matches {
	reason := strings.ToLower(strings.TrimSpace(q.Reason))
	hasReason := func(text string) bool { return reason == "" || strings.Contains(strings.ToLower(text), reason) }
	singles, lists := m.bansOn(q.Subject)
	found := matches{within: q.Subject.network}
	found.singles = slices.DeleteFunc(singles, func(ban Ban) bool { return q.Kind != "" && q.Kind != ban.kind() || !hasReason(ban.Reason) })
	slices.SortFunc(found.singles, func(a, b Ban) int { return a.Subject.compare(b.Subject) })
	for _, l := range lists {
		if q.Subject.user == "" && cmp.Or(q.Kind, Imported) == Imported && hasReason(l.source) {
			found.lists, found.masked = append(found.lists, l), append(found.masked, m.maskedIn(l))
		}
	}
	return found
}

// kind is for a single ban.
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
				if ban := l.ban(Subject{network: entry}); isAfter(ban) && !found.masked[i][entry] && !yield(ban) {
					return
				}
			}
		}
	}
}
