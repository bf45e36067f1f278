package redisconn

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

// minPoolSize is the fewest connections that a client must allow. The followers of the two feeds
// each hold one, and pipelines need the rest.
const minPoolSize = 4

// settings is the options of a client that matter here.
type settings struct {
	poolSize, maxActiveConns int
	readTimeout              time.Duration
	fromReplicas             bool // it sends reads to replicas
	caches                   bool // it has client-side caching on
}

// settingsOf returns the settings of one of go-redis's clients, or of a type that embeds one. For
// any other type, known is false.
func settingsOf(client redis.UniversalClient) (s settings, known bool) {
	switch c := client.(type) {
	case interface{ Options() *redis.ClusterOptions }:
		o := c.Options()
		return settings{
			poolSize:       o.PoolSize,
			maxActiveConns: o.MaxActiveConns,
			readTimeout:    o.ReadTimeout,
			fromReplicas:   o.ReadOnly,
			caches:         cachesAnswers(o),
		}, true
	case interface{ Options() *redis.Options }:
		o := c.Options()
		return settings{
			poolSize:       o.PoolSize,
			maxActiveConns: o.MaxActiveConns,
			readTimeout:    o.ReadTimeout,
			caches:         cachesAnswers(o),
		}, true
	}
	return s, false
}

// cachesAnswers reports whether the options turn on client-side caching. It looks the fields up by
// name, since go-redis has them only from version 9.22.
func cachesAnswers[O redis.Options | redis.ClusterOptions](options *O) bool {
	return slices.ContainsFunc([]string{"ClientSideCacheConfig", "ClientSideCache"}, func(name string) bool {
		field := reflect.ValueOf(options).Elem().FieldByName(name)
		return field.IsValid() && !field.IsZero()
	})
}

// checkClient refuses a client that could give stale answers, or that has too few connections. It
// accepts a client whose options it cannot read.
func checkClient(client redis.UniversalClient) error {
	if _, isRing := client.(interface{ Options() *redis.RingOptions }); isRing {
		return errors.New("redis.Ring is not supported, because it moves keys between shards unannounced: " +
			"use a Client, a failover client or a ClusterClient")
	}
	s, known := settingsOf(client)
	switch {
	case !known:
		return nil
	case s.fromReplicas:
		return errors.New("the Redis client reads from replicas (ReadOnly, RouteByLatency or RouteRandomly), " +
			"which lag: pass one that uses only masters")
	case s.caches:
		return errors.New("the Redis client has client-side caching on, whose answers lag: pass one without it")
	case s.poolSize < minPoolSize:
		return fmt.Errorf("the Redis client's PoolSize is %d: at least %d is needed", s.poolSize, minPoolSize)
	case s.maxActiveConns > 0 && s.maxActiveConns < minPoolSize:
		return fmt.Errorf("the Redis client's MaxActiveConns is %d: at least %d is needed",
			s.maxActiveConns, minPoolSize)
	}
	return nil
}
