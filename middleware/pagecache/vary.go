package pagecache

import (
	"iter"
	"net/http"
	"slices"
	"strings"
)

// A route learns from its responses which request headers they vary by. From then on those are in the
// key, and the handlers see them. A header that a request lacks adds nothing to the key, so a
// response that was made without it stays right for such requests, on instances that know more or less.

// maxVary bounds the names that a route learns. Past it, the route varies by everything.
const maxVary = 32

// headerNames are in net/http's spelling. Those of a route are sorted.
type headerNames []string

var credentials = headerNames{"Authorization", "Cookie", "Proxy-Authorization"}

func varyOf(header http.Header) (names headerNames) {
	for name := range elements(header["Vary"]) {
		names = append(names, http.CanonicalHeaderKey(name))
	}
	return names
}

// earlierVaryOf returns the names that the earlier middlewares have set, but for those that they deal with themselves.
func earlierVaryOf(header http.Header) headerNames {
	return slices.DeleteFunc(varyOf(header), func(name string) bool {
		isCORS := name == "Origin" || strings.HasPrefix(name, "Access-Control-")
		return isCORS || name == "Accept-Encoding" || name == "*" || slices.Contains(credentials, name)
	})
}

// elements yields those of a header that is a list.
func elements(lines []string) iter.Seq[string] {
	return strings.FieldsSeq(strings.ReplaceAll(strings.Join(lines, ","), ",", " "))
}

// hasCredentialsOf reports whether a request's response would be its sender's own, which a public route does not store.
func (names headerNames) hasCredentialsOf(request *http.Request) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.Contains(credentials, name) && request.Header[name] != nil
	})
}

func (names headerNames) isEverything() bool { return slices.Contains(names, "*") }

// isCoveredBy reports whether a response that varies by some headers has been shown those that the request has.
// The route learns the others.
func (v *visit) isCoveredBy(names headerNames) (covered bool) {
	covered = true
	for _, name := range names {
		if !slices.Contains(*v.vary, name) {
			v.route.learn(name)
			covered = covered && name != "*" && v.gin.Request.Header[name] == nil
		}
	}
	return covered
}

func (r *route) learn(name string) {
	for {
		known := r.vary.Load()
		if len(*known) >= maxVary {
			name = "*"
		}
		place, found := slices.BinarySearch(*known, name)
		if found {
			return
		}
		more := slices.Insert(slices.Clone(*known), place, strings.Clone(name))
		if r.vary.CompareAndSwap(known, &more) {
			return
		}
	}
}
