package coherence

import (
	"context"
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// followerWait is how long a reader waits for the feed before its filter says "maybe".
const followerWait = 20 * time.Millisecond

// Filter starts the filter for a scope, or returns the one that has the same
// cfg.Key. It fills in cfg's Ready, Locks and Shared.
func (k *Keeper) Filter(scope string, d *Declaration, cfg bloom.Config) *bloom.Filter {
	cfg.Ready = func() bool { return d.Ready() && k.Trusted() }
	cfg.Locks = k.Store
	if k.redis != nil {
		cfg.Locks, cfg.Shared = store.Redis{Conn: k.redis}, k.shared(scope)
	}
	k.mu.Lock()
	if k.filters[scope] == nil {
		k.filters[scope] = map[string]*bloom.Filter{}
	}
	f, exists := k.filters[scope][cfg.Key]
	if !exists {
		f = bloom.New(cfg)
		k.filters[scope][cfg.Key] = f
	}
	k.mu.Unlock()
	if !exists {
		k.Go(func(<-chan struct{}) { f.Run(k.Life) })
	}
	return f
}

func (k *Keeper) shared(scope string) *bloom.Shared {
	return &bloom.Shared{
		Conn:     k.redis,
		Position: k.follower.Position,
		CaughtUp: func() bool { return k.caughtUp("", time.Second) },
		AskPeers: func() bool { return k.members.Load() > 1 && k.feed.Publish(eventWant+" "+scope) == nil },
		Replay: func(ctx context.Context, from stream.ID, add func([]string)) (reset error) {
			err := k.feed.Replay(ctx, from, func(event string) {
				eachLine(event, func(kind, about string, words []string) {
					if kind == eventKeys && about == scope {
						add(words)
					} else if kind == eventAll || kind == eventLost && about == scope {
						reset = stream.ErrGap
					}
				})
			})
			return errors.Join(err, reset)
		},
	}
}

// HeadKey returns the key of the feed's head if it can be read along with
// entries, and otherwise "".
func (k *Keeper) HeadKey() string {
	if _, shared := k.Store.(store.Redis); shared {
		return k.feed.HeadKey()
	}
	return ""
}

// Heard reports whether the filters have every key that was announced before
// the caller's read of the store. Head is the value of HeadKey in that read.
func (k *Keeper) Heard(head string) bool {
	return k.feed == nil || k.caughtUp(stream.ID(head), min(followerWait, k.Budget/5))
}

// caughtUp waits for the follower to reach head, or the present head if that is empty.
func (k *Keeper) caughtUp(head stream.ID, patience time.Duration) bool {
	if head == "" {
		head, _ = k.feed.Head() // empty again on an error
	}
	return head != "" && k.follower.Await(head, patience)
}
