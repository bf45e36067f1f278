package redisconn

import (
	"context"
	"strconv"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// sampledSlots is how many keys tagOnEachMaster tries. That is enough to find every master that has
// more than a handful of the 16,384 slots.
const sampledSlots = 2048

// clusterClient is a redis.ClusterClient, or a type that embeds one.
type clusterClient interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// topology says which master serves a key.
//
// It finds the masters by looking up sample keys. The client's own list would not do, since it
// goes on holding a dead master after its replica has taken over.
type topology struct {
	client clusterClient
	// loaded is set once the client has a map of the slots. Until then, MasterForKey can block.
	loaded atomic.Bool
}

// masterOf returns the address of a key's master.
func (t *topology) masterOf(ctx context.Context, key string) (string, error) {
	master, err := t.client.MasterForKey(ctx, key)
	if err != nil {
		return "", err
	}
	return master.Options().Addr, nil
}

// tagOnEachMaster returns a hash tag for each master that has slots.
func (t *topology) tagOnEachMaster(ctx context.Context) (tags []string, err error) {
	if !t.loaded.Load() {
		// ForEachMaster is called only because it makes the client load its map of the slots.
		doNothing := func(context.Context, *redis.Client) error { return nil }
		if err := t.client.ForEachMaster(ctx, doNothing); err != nil {
			return nil, err
		}
		t.loaded.Store(true)
	}
	seen := map[string]bool{}
	for i := range sampledSlots {
		tag := strconv.Itoa(i)
		master, err := t.masterOf(ctx, tag)
		if err != nil {
			return nil, err
		}
		if !seen[master] {
			seen[master] = true
			tags = append(tags, tag)
		}
	}
	return tags, nil
}
