package redisconn

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// The followers of the two feeds each hold a connection, and pipelines need the rest.
const minPoolSize = 4

// settings is the options of a client that matter here.
type settings struct {
	poolSize, maxActiveConns int
	readTimeout              time.Duration
	fromReplicas, caches     bool
}

// settingsOf knows go-redis's clients, and the types that embed one.
func settingsOf(client redis.UniversalClient) (s settings, known bool) {
	switch c := client.(type) {
	case interface{ Options() *redis.ClusterOptions }:
		o := c.Options()
		return settings{o.PoolSize, o.MaxActiveConns, o.ReadTimeout, o.ReadOnly, cachesAnswers(o)}, true
	case interface{ Options() *redis.Options }:
		o := c.Options()
		return settings{o.PoolSize, o.MaxActiveConns, o.ReadTimeout, false, cachesAnswers(o)}, true
	}
	return s, false
}

// cachesAnswers looks the options up by name, since go-redis has them only from version 9.22.
func cachesAnswers[O redis.Options | redis.ClusterOptions](options *O) bool {
	return slices.ContainsFunc([]string{"ClientSideCacheConfig", "ClientSideCache"}, func(name string) bool {
		field := reflect.ValueOf(options).Elem().FieldByName(name)
		return field.IsValid() && !field.IsZero()
	})
}

func checkClient(client redis.UniversalClient) error {
	if _, isRing := client.(interface{ Options() *redis.RingOptions }); isRing {
		return errors.New("redis.Ring is not supported, because it moves keys between shards unannounced: use a Client, a failover client or a ClusterClient")
	}
	switch s, known := settingsOf(client); {
	case !known:
		return nil
	case s.fromReplicas:
		return errors.New("the Redis client reads from replicas (ReadOnly, RouteByLatency or RouteRandomly), which lag: pass one that uses only masters")
	case s.caches:
		return errors.New("the Redis client has client-side caching on, whose answers lag: pass one without it")
	case s.poolSize < minPoolSize:
		return fmt.Errorf("the Redis client's PoolSize is %d: at least %d is needed", s.poolSize, minPoolSize)
	case s.maxActiveConns > 0 && s.maxActiveConns < minPoolSize:
		return fmt.Errorf("the Redis client's MaxActiveConns is %d: at least %d is needed", s.maxActiveConns, minPoolSize)
	}
	return nil
}
