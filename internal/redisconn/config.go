package redisconn

import (
	"cmp"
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

// validPrefix leaves out braces, which would move keys to other Cluster slots, and spaces, which
// memcached does not allow in keys.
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
