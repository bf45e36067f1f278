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

	// Entry is the key that the job is to fill, if there is one. It has the {tag} of Key. The lock is not
	// tried while that holds a value, unless the Head of the value is Seen.
	Entry, Seen string

	// Acquire sets one of these: the owner who holds the lock now, or the value under Entry.
	Holder, Found string

	// Fill is what Release stores under Entry, for FillTTL. One that Yields does not replace a value other than Seen.
	Fill    string
	FillTTL time.Duration
	Yields  bool
}

// Held reports whether Acquire has given the lock to its Owner.
func (l *Lock) Held() bool { return l.Holder == l.Owner }

// Keep renews locks, which have one TTL, until stop is called. It does so every third of that TTL, so that
// a failure is followed by two more tries in time. Stop waits for a renewal in progress, so none can follow it.
func Keep(s Store, locks []Lock) (stop func()) {
	if len(locks) == 0 {
		return func() {}
	}
	var mu sync.Mutex // held through a renewal, and guards timer and stopped
	var timer *time.Timer
	stopped, every := false, locks[0].TTL/3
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
		_ = s.Acquire(bare) // it is tried again
		timer.Reset(every)
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

// jobTTL is that of Exclusively's locks.
const jobTTL = 3 * time.Second

// Exclusively runs a job unless another instance holds its lock, and then keeps the lock for as long as the job says.
func Exclusively(s Store, key string, job func() (pause time.Duration)) {
	lock := []Lock{{Key: key, Owner: keytext.Random(), TTL: jobTTL}}
	if s.Acquire(lock) != nil || !lock[0].Held() {
		return
	}
	stop := Keep(s, lock)
	pause := job()
	stop()
	lock[0].TTL = pause
	if pause > 0 {
		_ = s.Acquire(lock) // otherwise it expires
	} else {
		_ = s.Release(lock) // the same
	}
}
