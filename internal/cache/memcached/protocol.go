package memcached

import (
	"strings"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// mixedKey, after the prefix, is the key that says that instances of another protocol have used the prefix.
// Without a roll of members, such instances show only through fleet.ForeignKey, which their loads create. An
// instance that only writes leaves no sign. So only an operator can tell that the last one has gone, and says so
// by deleting the key.
const mixedKey = ":mixed"

// Mixed reports whether nothing is cached because of an instance that speaks another protocol.
func (m *Member) Mixed() bool { return m.mixed.Load() }

// followProtocols stops caching when it finds signs of another protocol, and invalidates everything once mixedKey
// has been deleted. The caller holds mu.
func (m *Member) followProtocols() error {
	var found [2]string
	if err := m.store.Read([]string{m.prefix + fleet.ForeignKey, m.prefix + mixedKey}, found[:]); err != nil {
		return err
	}
	seen := found[0] != "" && !strings.HasPrefix(found[0], intentPrefix) // an intent there may be this protocol's own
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
	return m.store.Write(
		store.Item{Key: m.prefix + mixedKey, Value: "1"},
		store.Item{Key: m.prefix + fleet.ForeignKey}, // an empty value deletes the key
	)
}
