package memcached

import (
	"strings"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// mixedKey says that the instances of another protocol have used the prefix. Without a roll they show only by
// fleet.ForeignKey, which their loads make. One that only writes leaves no sign, and so nothing but an operator
// can tell that the last has gone.
const mixedKey = ":mixed"

// Mixed reports whether nothing is cached because of an instance that speaks another protocol.
func (m *Member) Mixed() bool { return m.mixed.Load() }

// followProtocols needs mu.
func (m *Member) followProtocols() error {
	var found [2]string
	if err := m.store.Read([]string{m.prefix + fleet.ForeignKey, m.prefix + mixedKey}, found[:]); err != nil {
		return err
	}
	seen := found[0] != "" && !strings.HasPrefix(found[0], intentPrefix)
	mixed := seen || found[1] != ""
	switch {
	case mixed == m.mixed.Load():
	case mixed:
		m.logger.Warn("ginshield: another release has used this memcached, so nothing is cached; "+
			"delete the key when its last instance has gone", "key", m.prefix+mixedKey)
	default:
		if err := m.invalidateAll(); err != nil {
			return err
		}
	}
	m.mixed.Store(mixed)
	if !seen {
		return nil
	}
	return m.store.Write(store.Item{Key: m.prefix + mixedKey, Value: "1"}, store.Item{Key: m.prefix + fleet.ForeignKey})
}
