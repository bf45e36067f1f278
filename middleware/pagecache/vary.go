package pagecache

import (
	"iter"
	"net/http"
	"slices"
	"strings"
)

// A route learns from its responses which request headers they vary by. From then on those headers are in the
// key, and the handlers see them. A header that a request lacks adds nothing to the key. So a response that
// was made without a header stays right for the requests that lack it, even on instances that have learnt
// more or fewer names.

// maxVary bounds the names that a route learns. Past it, the route varies by "*", and nothing is cached.
const maxVary = 32

// headerNames lists header names in net/http's canonical form. A route's list is sorted.
type headerNames []string

var credentials = headerNames{"Authorization", "Cookie", "Proxy-Authorization"}

// varyOf returns the names in a response's Vary header.
func varyOf(header http.Header) (names headerNames) {
	for name := range elements(header["Vary"]) {
		names = append(names, http.CanonicalHeaderKey(name))
	}
	return names
}

// earlierVaryOf returns the names that the earlier middlewares have put in Vary. It leaves out "*" and the
// headers of CORS, compression and authentication, which those middlewares deal with themselves on every
// request.
func earlierVaryOf(header http.Header) headerNames {
	return slices.DeleteFunc(varyOf(header), func(name string) bool {
		isCORS := name == "Origin" || strings.HasPrefix(name, "Access-Control-")
		return isCORS || name == "Accept-Encoding" || name == "*" || slices.Contains(credentials, name)
	})
}

// elements yields the elements of a header whose lines are comma-separated lists.
func elements(lines []string) iter.Seq[string] {
	return strings.FieldsSeq(strings.ReplaceAll(strings.Join(lines, ","), ",", " "))
}

// hasCredentialsOf reports whether the names include a header of credentials that the request has. A response
// that varies by such a header is its caller's own, and a public route does not store it.
func (names headerNames) hasCredentialsOf(request *http.Request) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.Contains(credentials, name) && request.Header[name] != nil
	})
}

func (names headerNames) isEverything() bool { return slices.Contains(names, "*") }

// isCoveredBy reports whether a response that varies by names is right for this request, which is so if the
// visit's key has each of those headers that the request has. As a side effect, the route learns the names
// that it did not know.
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

// learn adds a name to the headers that the route varies by.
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
