package pagecache

import (
	"net/http"
	"slices"
	"strings"
	"time"
)

// tagPrefix starts the ETags that are made here.
const tagPrefix = `"gs-`

// encodedTag gives each encoding of a body its own ETag, as a strong one must have.
func encodedTag(tag, encoding []string) []string {
	if len(encoding) == 0 {
		return slices.Clip(tag)
	}
	return []string{strings.TrimSuffix(tag[0], `"`) + "-" + encoding[0] + `"`}
}

var conditionHeaders = []string{"If-None-Match", "If-Modified-Since", "If-Match", "If-Unmodified-Since"}

func hasOurTag(h http.Header) bool {
	return strings.Contains(h.Get("If-Range")+h.Get("If-Match")+h.Get("If-None-Match"), tagPrefix)
}

func isConditional(h http.Header) bool {
	return slices.ContainsFunc(conditionHeaders, func(name string) bool { return h[name] != nil })
}

// evaluateConditions returns 200, 304 or 412. It has net/http evaluate them, for a response without a body.
func evaluateConditions(request *http.Request, response http.Header) int {
	conditions := http.Header{}
	for _, name := range conditionHeaders {
		conditions.Set(name, strings.Join(request.Header[name], ", "))
	}
	var modified time.Time
	if text := response.Get("Last-Modified"); text != "" {
		modified, _ = http.ParseTime(text) // one that is not valid counts as none
	}
	w := &statusWriter{header: http.Header{"Etag": response["Etag"], "Content-Type": nil}}
	http.ServeContent(w, &http.Request{Method: http.MethodHead, Header: conditions}, "", modified, strings.NewReader(""))
	return w.status
}

// statusWriter keeps only the status.
type statusWriter struct {
	header http.Header
	status int
}

func (w *statusWriter) Header() http.Header { return w.header }

func (w *statusWriter) WriteHeader(status int) { w.status = status }

func (*statusWriter) Write(p []byte) (int, error) { return len(p), nil }
