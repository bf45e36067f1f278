package memcached

import (
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// Without a roll, the instances of another protocol show only by fleet.ForeignKey, which their loads make
// when it is missing. So it is deleted once a second, and another key says that it has been seen lately.
const (
	mixedKey  = ":mixed"
	mixedLife = 10 * time.Minute
)

// Mixed reports whether nothing is cached because of an instance that speaks another protocol.
func (m *Member) Mixed() bool { return m.mixed.Load() }

// followProtocols needs mu.
func (m *Member) followProtocols() error {
	var found [2]string
	if err := m.store.Read([]string{m.prefix + fleet.ForeignKey, m.prefix + mixedKey}, found[:]); err != nil {
		return err
	}
	seen, mixed := found[0] != "", found[0] != "" || found[1] != ""
	switch {
	case mixed == m.mixed.Load():
	case mixed:
		m.logger.Warn("ginshield: an instance of another release has used this prefix; nothing is cached until 10 minutes after it has gone")
	default:
		if err := m.invalidateAll(); err != nil {
			return err
		}
	}
	m.mixed.Store(mixed)
	if !seen {
		return nil
	}
	sign := store.Item{Key: m.prefix + mixedKey, Value: "1", TTL: mixedLife}
	return m.store.Write(sign, store.Item{Key: m.prefix + fleet.ForeignKey})
}
