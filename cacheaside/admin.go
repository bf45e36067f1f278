package cacheaside

import (
	"cmp"
	"context"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Handler returns an HTTP endpoint for operators, which shows the stats and purges entries. It ignores the
// path, and checks no credentials: mount it behind your own authentication.
//
//	GET                              this instance's Stats, as JSON
//	DELETE ?lookup=products.id&key=7 purges one key, as Lookup.Invalidate does
//	DELETE ?lookup=products.id       purges all the entries of a lookup, named as in Stats
//	DELETE ?lookup=(scope)           purges the entries of every scope
//	DELETE ?table=products           purges a table, as Cache.InvalidateTables does
//
// A purge holds on every instance, and is answered with 204. Write a key as plain text if it is a string or a
// UUID, and otherwise as JSON. An error is answered with a JSON object that has the field "error".
func (c *Cache) Handler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		switch r.Method {
		case http.MethodGet, http.MethodHead:
			respond(w, http.StatusOK, c.Stats())
		case http.MethodDelete:
			if err := c.purge(r.Context(), r.URL.RawQuery); err != nil {
				refuse(w, err)
			} else {
				w.WriteHeader(http.StatusNoContent)
			}
		default:
			w.Header().Set("Allow", "GET, HEAD, DELETE")
			refuse(w, refusal{http.StatusMethodNotAllowed, "want GET for stats, or DELETE for a purge"})
		}
	})
}

// refusal is a mistake in a request, with the HTTP status that answers it.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

// refuse answers with an error. Any error but a refusal means that the cache could not do the purge, and gets
// 503.
func refuse(w http.ResponseWriter, err error) {
	var r refusal
	if !errors.As(err, &r) {
		r.status = http.StatusServiceUnavailable
	}
	respond(w, r.status, map[string]string{"error": err.Error()})
}

func respond[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // it fails only if the client has gone
}

// purge carries out a DELETE. It refuses unknown parameters, since a misspelt "key" would otherwise empty a
// whole lookup.
func (c *Cache) purge(ctx context.Context, rawQuery string) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	query, err := url.ParseQuery(rawQuery)
	// hasOnly reports whether the query has each of these parameters once, and no other.
	hasOnly := func(names ...string) bool {
		for _, name := range names {
			if len(query[name]) != 1 {
				return false
			}
		}
		return err == nil && len(query) == len(names)
	}
	table, lookupName := query.Get("table"), query.Get("lookup")
	rd := c.lookups.Readers()[lookupName]
	switch {
	case hasOnly("table") && !c.isCached(table):
		return refusal{http.StatusNotFound, fmt.Sprintf("nothing is cached of table %.100q", table)}
	case hasOnly("table"):
		return c.InvalidateTables(ctx, table)
	case !hasOnly("lookup") && !hasOnly("lookup", "key"):
		return refusal{http.StatusBadRequest, "want the parameter table, or lookup, or lookup and key, each once"}
	case rd == nil:
		return refusal{http.StatusNotFound, fmt.Sprintf("there is no lookup %.100q: GET lists them", lookupName)}
	case hasOnly("lookup"):
		return c.purgeVariants(lookupName)
	case rd.IsScopeOrPage():
		return refusal{http.StatusBadRequest, "a route or a scope has no keys to name: purge all of it, or a table"}
	default:
		return c.purgeKey(ctx, rd, query.Get("key"))
	}
}

// purgeVariants purges the lookup with this name, and those that repeat the name with a number, such as
// "(scope)#2".
func (c *Cache) purgeVariants(first string) error {
	set := c.coordinator.Invalidator.NewChangeSet()
	for name, rd := range c.lookups.Readers() {
		if name == first || strings.HasPrefix(name, first+"#") {
			rd.Purge(set)
		}
	}
	return c.publish(set)
}

func (c *Cache) purgeKey(ctx context.Context, rd lookup.Reader, text string) error {
	set := c.coordinator.Invalidator.NewChangeSet()
	if err := rd.PurgeKey(ctx, func(key any) error { return parseKey(text, key) }, set); err != nil {
		return err
	}
	return c.publish(set)
}

// parseKey decodes text into key, which must be a pointer.
func parseKey(text string, key any) error {
	keyType := reflect.TypeOf(key).Elem()
	if _, isText := key.(encoding.TextUnmarshaler); isText || keyType.Kind() == reflect.String {
		quoted, _ := json.Marshal(text) // a string cannot fail
		text = string(quoted)
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	// Both are needed: only a Decoder rejects unknown fields, and only Unmarshal rejects text after the value.
	if err := cmp.Or(json.Unmarshal([]byte(text), new(json.RawMessage)), decoder.Decode(key)); err != nil {
		return refusal{http.StatusBadRequest, fmt.Sprintf("want a key of type %v: %.200v", keyType, err)}
	}
	return nil
}
