// Package ginshield keeps traffic from taking down the database of a Gin and
// GORM application. It runs in one process with nothing to install, and across
// a fleet on Redis. This package is only the overview; import these:
//
//   - [github.com/ginshield/ginshield/middleware] limits each address and each
//     user, and refuses the banned.
//   - [github.com/ginshield/ginshield/cacheaside] caches GORM's queries, and
//     invalidates them from GORM's own writes. It shields the database from
//     reads of keys that do not exist, from a hot key that expires, and from
//     many keys that expire together.
//   - [github.com/ginshield/ginshield/middleware/pagecache] caches whole
//     responses in that cache.
//   - [github.com/ginshield/ginshield/ratelimit] and
//     [github.com/ginshield/ginshield/blacklist] are the token buckets and the
//     bans on their own, for use outside HTTP.
//
// Every constructor takes a Redis client, or nil to work in process. When Redis
// is dead or frozen, a request waits for it no longer than a short budget, and
// later requests do not wait at all until Redis is back.
package ginshield
