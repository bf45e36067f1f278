package coherence

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/fleet"
)

const (
	// longOutage is long enough for a writer to start, write and die unseen.
	longOutage = time.Second
	// startWait bounds how long New and Declare wait for the other instances.
	startWait = 2 * time.Second
)

// upkeep is the state of the rounds that keep the catalog current and restore trust.
type upkeep struct {
	mu       sync.Mutex // held through a round; requests never take it
	view     fleet.View // the last one applied
	outages  uint64     // those that a beat has followed
	resumeAt int64      // when that beat ran
	nudgedAt time.Time
}

// Declaration is one lookup's items.
type Declaration struct {
	items []catalog.Item
	ready atomic.Bool
}

// Ready reports whether every writer knows the items. Nothing may be cached before.
func (d *Declaration) Ready() bool { return d.ready.Load() }

func (k *Keeper) start() {
	if k.follower != nil {
		k.Go(func(<-chan struct{}) { k.follower.Run(k.Life) })
	}
	if _, err := k.round(); err != nil {
		k.missed.Add(1) // so that Close, too, knows that something may be owed
	}
	if len(k.servers) == 0 {
		return
	}
	k.Go(func(stop <-chan struct{}) {
		for pause := time.Millisecond; ; {
			// Twice: the second beat tells the others that the first one's view is applied.
			_, _ = k.round() // a failure shows in the second too
			if settled, _ := k.round(); settled {
				pause = fleet.BeatEvery
			} else if pause *= 2; pause > fleet.BeatEvery {
				pause = time.Millisecond
			} else {
				pause = min(pause, 50*time.Millisecond)
			}
			if !k.rest(stop, pause) {
				return
			}
		}
	})
}

// rest waits for the next round, which comes early when trust is lost.
func (k *Keeper) rest(stop <-chan struct{}, pause time.Duration) bool {
	const slice = 50 * time.Millisecond
	for ; pause > 0; pause -= slice {
		select {
		case <-stop:
			return false
		case <-k.kick:
			return true
		case <-time.After(min(pause, slice)):
		}
		if !k.Trusted() {
			break
		}
	}
	return true
}

func (k *Keeper) wake() {
	select {
	case k.kick <- struct{}{}:
	default:
	}
}

// Declare adds a lookup's items to the catalog, and gives the other instances
// a moment to hear of them.
func (k *Keeper) Declare(items []catalog.Item) *Declaration {
	d := &Declaration{items: items}
	k.mu.Lock()
	k.declarations = append(k.declarations, d)
	k.mu.Unlock()
	for deadline, pause := time.Now().Add(startWait), time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if _, err := k.round(); err != nil || d.Ready() || time.Now().After(deadline) {
			k.wake()
			return d
		}
		time.Sleep(pause)
	}
}

// round repairs, beats and applies the view. Settled means that nothing is awaited.
func (k *Keeper) round() (settled bool, err error) {
	u := &k.upkeep
	u.mu.Lock()
	defer u.mu.Unlock()
	if err := k.Life.Err(); err != nil {
		return false, err
	}
	k.mu.Lock()
	declarations := slices.Clone(k.declarations)
	k.mu.Unlock()
	var declared []catalog.Item
	for _, d := range declarations {
		declared = append(declared, d.items...)
	}
	if k.member == nil {
		k.adopt(declared)
		for _, d := range declarations {
			d.ready.Store(true)
		}
	}

	outages, _ := k.health()
	for _, s := range k.servers {
		if s.Up() && s.TakeLongestOutage() >= longOutage {
			k.missed.Add(1)
		}
	}
	// Before the beat, which tells the others that this instance owes nothing.
	if err := k.repair(); err != nil {
		return false, err
	}
	if k.member != nil {
		if settled, err = k.beat(declarations, declared, outages); err != nil || u.view.Applied < u.resumeAt {
			return false, err
		}
	}
	k.checked.Store(outages)
	return settled || k.member == nil, nil
}

func (k *Keeper) beat(declarations []*Declaration, declared []catalog.Item, outages uint64) (settled bool, err error) {
	u := &k.upkeep
	resumed := outages != u.outages
	view, err := k.member.Beat(declared, u.view, resumed)
	if err != nil {
		k.redis.Trip(err) // without beats, nobody would notice a writer that is gone
		return false, err
	}
	k.adopt(slices.Collect(maps.Keys(view.Items)))
	k.members.Store(int64(view.Members))
	// Until a late starter has the catalog, it cannot tell which writes matter.
	if view.Flush != "" || resumed && u.view.Now == 0 {
		k.missed.Add(1)
		if err := k.repair(); err != nil {
			return false, err
		}
	}
	lateStart := u.view.Now == 0
	u.view = view
	if resumed {
		// The others may have written during the outage. Wait until each has
		// beaten since, and so has repaired, or has been found gone.
		if u.outages, u.resumeAt = outages, view.Now; lateStart {
			u.resumeAt += startWait.Microseconds() // those that started beside it are not on the roll yet
		}
	} else if view.Applied >= u.resumeAt {
		u.resumeAt = 0
	}
	settled = u.resumeAt == 0 && view.Flush == ""
	for _, d := range declarations {
		if !d.Ready() && slices.ContainsFunc(d.items, func(item catalog.Item) bool { return view.Items[item] > view.Applied }) {
			settled = false
		} else {
			d.ready.Store(true)
		}
	}
	if settled {
		u.nudgedAt = time.Time{}
	} else if view.Members > 1 && time.Since(u.nudgedAt) > fleet.BeatEvery/2 {
		u.nudgedAt = time.Now()
		err = k.feed.Publish(eventBeat)
	}
	return settled, err
}

func (k *Keeper) adopt(items []catalog.Item) {
	if next := catalog.New(items); !maps.EqualFunc(next.Tables, k.Catalog().Tables, (*catalog.Table).Equal) {
		k.catalog.Store(next)
	}
}

// repair makes good all missed invalidations at once, so it needs no list of them.
func (k *Keeper) repair() error {
	missed := k.missed.Load()
	if missed == k.repaired.Load() {
		return nil
	}
	if err := k.Store.Apply([]store.Op{{Verb: store.Remove, Key: k.Key(Epoch)}}); err != nil {
		return err
	}
	if err := k.broadcast(eventAll); err != nil {
		return err
	}
	k.repaired.Store(missed)
	if k.upkeep.view.Now != 0 {
		k.Logger.Info("ginshield: invalidated the whole cache, because writes may have gone unheard")
	}
	return nil
}
