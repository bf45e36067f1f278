package store

import (
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/keytext"
)

// Lock lets one instance do a job for the whole fleet: load an entry, scan a column, save a
// snapshot or read the journal. It is a key with a TTL that its holder renews, so the job may take
// any time, and a dead holder delays it by one TTL. A lock that is lost only has the job done twice.
type Lock struct {
	Key, Owner string
	TTL        time.Duration

	// Entry is the key that the job is to fill, or "". It must have the same Redis Cluster {tag} as Key. Acquire
	// does not take the lock while Entry holds a value, unless the value's Head equals Seen: the caller has then
	// already seen that value, and wants to replace it.
	Entry, Seen string

	// Acquire sets either Holder, to the owner who holds the lock now, or Found, to the value under Entry.
	Holder, Found string

	// Fill is the value that Release stores under Entry, for FillTTL. If Yields is true, Release leaves an
	// existing value in place, unless that value's Head equals Seen.
	Fill    string
	FillTTL time.Duration
	Yields  bool
}

// Held reports whether Acquire has given the lock to its Owner.
func (l *Lock) Held() bool { return l.Holder == l.Owner }

// Keep renews locks until stop is called. The locks must all have the same TTL. They are renewed every third of
// it, so that a failed renewal is followed by two more tries in time. Stop waits for a renewal in progress, so no
// renewal happens after it has returned.
func Keep(s Store, locks []Lock) (stop func()) {
	if len(locks) == 0 {
		return func() {}
	}
	var mu sync.Mutex // held through a renewal, and guards timer and stopped
	var timer *time.Timer
	var stopped bool
	every := locks[0].TTL / 3
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(every, func() {
		mu.Lock()
		defer mu.Unlock()
		if stopped {
			return
		}
		bare := make([]Lock, len(locks))
		for i := range locks {
			bare[i] = Lock{Key: locks[i].Key, Owner: locks[i].Owner, TTL: locks[i].TTL}
		}
		_ = s.Acquire(bare) // after a failure, the next renewal tries again
		timer.Reset(every)
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

// jobTTL is the TTL of the lock that Exclusively holds while its job runs.
const jobTTL = 3 * time.Second

// Exclusively runs a job under the lock with the given key. It skips the job if another instance holds the lock,
// or the store fails. Afterwards the lock stays taken for the pause that the job returns, so that no instance
// repeats the job sooner.
func Exclusively(s Store, key string, job func() (pause time.Duration)) {
	lock := []Lock{{Key: key, Owner: keytext.Random(), TTL: jobTTL}}
	if err := s.Acquire(lock); err != nil || !lock[0].Held() {
		return
	}
	stop := Keep(s, lock)
	pause := job()
	stop()
	lock[0].TTL = pause
	if pause > 0 {
		_ = s.Acquire(lock) // after a failure, the lock expires at jobTTL
	} else {
		_ = s.Release(lock) // after a failure, the lock expires at jobTTL
	}
}
