package shop

import (
	"errors"
	"net/url"

	"github.com/redis/go-redis/v9"
)

// ParseRedisURL is redis.ParseURL, but its error does not repeat the URL, which may hold a password.
func ParseRedisURL(text string) (*redis.Options, error) {
	opts, err := redis.ParseURL(text)
	var malformed *url.Error
	if errors.As(err, &malformed) {
		return nil, malformed.Err
	}
	return opts, err
}
