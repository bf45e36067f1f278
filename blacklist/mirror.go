package blacklist

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/gaissmai/bart"

	"github.com/ginshield/ginshield/internal/ipset"
)

// mirror is an instance's copy of every ban, so that a check makes no network
// call and bans hold while Redis is away. In process it is the only copy.
type mirror struct {
	mu         sync.RWMutex // guards the fields below
	records    map[Subject]record
	exemptions map[Subject]record // see record.exempts
	networks   bart.Table[record] // the bans among records that fall on addresses
	counts     map[kind]int       // how many records there are of each kind
	endings    endings
	lists      []list // sorted by source; never changed in place, so readers may keep it after unlocking
}

// list is the entries that were last imported under one source. A removed source has an empty set.
type list struct {
	source string
	record record
	set    *ipset.Set
}

func (l list) ban(s Subject) Ban { return Ban{Subject: s, Source: l.source} }

func newMirror() *mirror {
	return &mirror{records: map[Subject]record{}, exemptions: map[Subject]record{}, counts: map[kind]int{}}
}

// check returns the ban that covers s, ignoring the allowlist. An entry of an imported list comes
// first, since it has no end.
func (m *mirror) check(s Subject) (Ban, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if !s.network.IsValid() {
		if r := m.records[s]; r.bans() {
			return r.ban(s), true
		}
		return Ban{}, false
	}
	for i := range m.lists {
		for network := s.network; network.IsValid(); network = wider(network) {
			var ok bool
			network, ok = m.lists[i].set.Covering(network)
			if !ok {
				break
			}
			if entry := (Subject{network: network}); !m.masked(entry, m.lists[i]) {
				return m.lists[i].ban(entry), true
			}
		}
	}
	// Of several bans that cover s, return the one that lasts longest: s is refused until that ends.
	var longest record
	var on Subject
	for network := s.network; network.IsValid(); network = wider(network) {
		var r record
		var ok bool
		network, r, ok = m.networks.LookupPrefixLPM(network)
		if !ok {
			break
		}
		if r.bans() && (!longest.bans() || r.outlasts(longest)) {
			longest, on = r, Subject{network: network}
		}
	}
	return longest.ban(on), longest.kind != ""
}

// masked reports whether an unban has taken an entry off a list. The caller holds mu.
func (m *mirror) masked(entry Subject, l list) bool {
	return m.records[entry].masks(l) || m.exemptions[entry].masks(l)
}

// maskedIn returns the entries that unbans have taken off a list.
func (m *mirror) maskedIn(l list) map[netip.Prefix]bool {
	m.mu.RLock()
	defer m.mu.RUnlock()
	masked := map[netip.Prefix]bool{}
	for _, records := range []map[Subject]record{m.records, m.exemptions} {
		for s, r := range records {
			if r.masks(l) && s.user == "" && l.set.Has(s.network) {
				masked[s.network] = true
			}
		}
	}
	return masked
}

// bansOn returns the manual and automatic bans that concern s: a user's own ban, the bans that
// overlap a network, or every ban for the zero Subject. It also returns all the imported lists as
// of the same moment.
func (m *mirror) bansOn(s Subject) (bans []Ban, _ []list) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for on, r := range m.records {
		concernsS := s == Subject{} || s == on || s.network.Overlaps(on.network)
		if concernsS && r.bans() {
			bans = append(bans, r.ban(on))
		}
	}
	return bans, m.lists
}

// mergeExemption stores r if it is an exemption that is newer than the subject's known one, and
// reports whether it did.
func (m *mirror) mergeExemption(s Subject, r record) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	newer := r.exempts() && r.replaces(m.exemptions[s])
	if newer {
		m.exemptions[s] = r
	}
	return newer
}

func (m *mirror) allExemptions() map[Subject]record {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return maps.Clone(m.exemptions)
}

// wider returns the network whose prefix is one bit shorter. For a /0 it returns an invalid Prefix.
func wider(network netip.Prefix) netip.Prefix {
	network, _ = network.Addr().Prefix(network.Bits() - 1)
	return network
}

func (m *mirror) record(s Subject) record {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.records[s]
}

// update calls change with the subject's record, under the lock, and stores the record that change
// returns unless it also returns false. update returns both of change's results.
func (m *mirror) update(s Subject, change func(old record) (record, bool)) (record, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r, ok := change(m.records[s])
	if !ok {
		return r, false
	}
	m.remove(s)
	m.records[s] = r
	m.counts[r.kind]++
	m.endings.add(s, m.records)
	if r.bans() && s.network.IsValid() {
		m.networks.Insert(s.network, r)
	}
	return r, true
}

// merge stores a record from Redis unless the mirror's own outranks it, and reports whether it did.
func (m *mirror) merge(s Subject, r record) bool {
	_, changed := m.update(s, func(old record) (record, bool) { return r, r.replaces(old) })
	return changed
}

// remove deletes the subject's record. The caller holds mu for writing.
func (m *mirror) remove(s Subject) {
	if r, ok := m.records[s]; ok {
		m.counts[r.kind]--
	}
	delete(m.records, s)
	m.networks.Delete(s.network)
}

// snapshot returns a copy of the records, and the lists.
func (m *mirror) snapshot() (map[Subject]record, []list) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return maps.Clone(m.records), m.lists
}

// sweep drops the expired records. It takes the write lock anew for each, so that checks can run in between.
func (m *mirror) sweep() {
	// Look under the read lock first. Waiting for the write lock behind a search would hold up every check.
	m.mu.RLock()
	due := m.endings.anyDue()
	m.mu.RUnlock()
	for due {
		var s Subject
		m.mu.Lock()
		s, due = m.endings.takeDue()
		if due && m.records[s].expired() {
			m.remove(s)
		}
		m.mu.Unlock()
	}
}

// count returns how many manual and automatic bans are in force.
func (m *mirror) count() (manualBans, automaticBans int) {
	m.sweep()
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.counts[manual], m.counts[automatic]
}

func (m *mirror) allLists() []list {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.lists
}

// findList returns the index at which a source's list is or would go, and whether it is there.
func findList(lists []list, source string) (int, bool) {
	return slices.BinarySearchFunc(lists, source, func(l list, source string) int {
		return strings.Compare(l.source, source)
	})
}

// list returns a source's list, or the zero list, whose set is nil, if the source is unknown.
func (m *mirror) list(source string) list {
	lists := m.allLists()
	if i, ok := findList(lists, source); ok {
		return lists[i]
	}
	return list{}
}

// mergeList stores l unless the mirror has a newer list of the same source. In storing it, it also
// drops the removed lists that have expired.
func (m *mirror) mergeList(l list) {
	m.mu.Lock()
	defer m.mu.Unlock()
	lists := slices.DeleteFunc(slices.Clone(m.lists), func(l list) bool { return l.record.expired() })
	if i, ok := findList(lists, l.source); !ok {
		m.lists = slices.Insert(lists, i, l)
	} else if l.record.version >= lists[i].record.version {
		lists[i] = l
		m.lists = lists
	}
}
