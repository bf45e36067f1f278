package redisconn

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"regexp"
	"time"

	"github.com/redis/go-redis/v9"
)

// DefaultPrefix starts every key, unless the program has chosen another.
const DefaultPrefix = "ginshield"

// Config holds the options that every public package has.
type Config struct {
	Prefix string
	Budget time.Duration
	Logger *slog.Logger
}

// The followers of the two feeds each hold a connection, and pipelines need the rest.
const minPoolSize = 4

// Braces would move keys to other Cluster slots, and memcached takes no spaces.
var validPrefix = regexp.MustCompile(`^[A-Za-z0-9_.:/-]{1,48}$`)

// Resolve fills in the defaults and checks the result.
func (c Config) Resolve() (Config, error) {
	c.Prefix = cmp.Or(c.Prefix, DefaultPrefix)
	c.Budget = cmp.Or(c.Budget, 100*time.Millisecond)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if !validPrefix.MatchString(c.Prefix) {
		return c, fmt.Errorf("option Prefix %q: use at most 48 letters, digits and _.:/-", c.Prefix)
	}
	if c.Budget < time.Millisecond {
		return c, fmt.Errorf("option Budget %v: must be at least 1ms", c.Budget)
	}
	return c, nil
}

// IsNil reports whether client is nil or holds a nil pointer.
func IsNil(client redis.UniversalClient) bool {
	v := reflect.ValueOf(client)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

func checkClient(client redis.UniversalClient) error {
	pool, caching := minPoolSize, false
	switch c := client.(type) {
	case *redis.Ring:
		return errors.New("redis.Ring is not supported, because it moves keys between shards unannounced: use a Client, a failover client or a ClusterClient")
	case *redis.ClusterClient:
		if c.Options().ReadOnly {
			return errors.New("the Redis client reads from replicas (ReadOnly, RouteByLatency or RouteRandomly), which lag: pass one that uses only masters")
		}
		pool, caching = c.Options().PoolSize, c.Options().ClientSideCacheConfig != nil
	case *redis.Client:
		pool, caching = c.Options().PoolSize, c.Options().ClientSideCacheConfig != nil || c.Options().ClientSideCache != nil
	}
	if caching {
		return errors.New("the Redis client has client-side caching on, whose answers lag: pass one without it")
	}
	if pool < minPoolSize {
		return fmt.Errorf("the Redis client's PoolSize is %d: at least %d is needed", pool, minPoolSize)
	}
	return nil
}
