package pagecache

import (
	"net/http"
	"slices"
	"strings"
	"time"
)

// tagPrefix starts every ETag that this package makes.
const tagPrefix = `"gs-`

// encodedTag returns the ETag header for a body that is sent with a Content-Encoding, which may be empty. A
// strong ETag must differ between the encodings of a body.
func encodedTag(tag, encoding []string) []string {
	if len(encoding) == 0 {
		return slices.Clip(tag)
	}
	return []string{strings.TrimSuffix(tag[0], `"`) + "-" + encoding[0] + `"`}
}

var conditionHeaders = []string{"If-None-Match", "If-Modified-Since", "If-Match", "If-Unmodified-Since"}

// hasOurTag reports whether a request's conditions name an ETag that this package has made.
func hasOurTag(h http.Header) bool {
	return strings.Contains(h.Get("If-Range")+h.Get("If-Match")+h.Get("If-None-Match"), tagPrefix)
}

func isConditional(h http.Header) bool {
	return slices.ContainsFunc(conditionHeaders, func(name string) bool { return h[name] != nil })
}

// evaluateConditions returns the status that a request's conditional headers call for: 200, 304 or 412. It
// has http.ServeContent evaluate them against an empty body.
func evaluateConditions(request *http.Request, response http.Header) int {
	conditions := http.Header{}
	for _, name := range conditionHeaders {
		conditions.Set(name, strings.Join(request.Header[name], ", "))
	}
	var modified time.Time
	if text := response.Get("Last-Modified"); text != "" {
		modified, _ = http.ParseTime(text) // a date that is not valid counts as absent
	}
	w := &statusWriter{header: http.Header{"Etag": response["Etag"], "Content-Type": nil}}
	head := &http.Request{Method: http.MethodHead, Header: conditions}
	http.ServeContent(w, head, "", modified, strings.NewReader(""))
	return w.status
}

// statusWriter is an http.ResponseWriter that records the status and discards the body.
type statusWriter struct {
	header http.Header
	status int
}

func (w *statusWriter) Header() http.Header { return w.header }

func (w *statusWriter) WriteHeader(status int) { w.status = status }

func (*statusWriter) Write(p []byte) (int, error) { return len(p), nil }
