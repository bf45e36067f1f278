package pagecache

import (
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/keytext"
)

// response is the stored form of a response. All the requests that it answers share it, so it must not be
// changed.
type response struct {
	Status  int
	Written bool // false if the handlers have only set a status, so that Gin or a middleware may add a body
	Aborted bool // true if a handler has called Abort
	Header  []headerField
	Body    string
	Vary    headerNames
	ETag    []string // the header's value; nil for a 404, or if the handlers have set their own
}

type headerField struct {
	Name   string
	Values []string
}

// response returns what has been recorded, in the form that is stored.
func (rec *recording) response() *response {
	header := rec.sentHeader()
	r := &response{
		Status: rec.writer.Status(), Written: rec.writer.Written(), Aborted: rec.context.IsAborted(),
		Body: string(rec.body), Vary: rec.vary(),
	}
	for _, name := range slices.Sorted(maps.Keys(header)) {
		if name != "Date" {
			r.Header = append(r.Header, headerField{name, header[name]})
		}
	}
	if r.Status == http.StatusOK && header["Etag"] == nil {
		representation := appendTexts(nil, header.Get("Content-Type"), header.Get("Content-Encoding"), r.Body)
		r.ETag = []string{tagPrefix + keytext.Digest(string(representation)) + `"`}
	}
	return r
}

// forbidsStoring reports whether Cache-Control has no-store, or has private on a public route.
func forbidsStoring(header http.Header, isPrivateRoute bool) bool {
	for directive := range elements(header["Cache-Control"]) {
		name, _, _ := strings.Cut(strings.ToLower(directive), "=")
		if name == "no-store" || name == "private" && !isPrivateRoute {
			return true
		}
	}
	return false
}

// mergeHeader adds one of the handlers' headers to those that the earlier middlewares have set. It replaces
// an earlier value, except in the list headers to which each middleware adds. The values are not copied:
// responses share them, as they share Gin's own content types.
func mergeHeader(into http.Header, name string, values []string) {
	switch name {
	case "Vary", "Link", "Set-Cookie", "Server-Timing", "Cache-Status":
		if earlier := into[name]; earlier != nil {
			values = slices.Concat(earlier, values)
		}
	}
	into[name] = slices.Clip(values)
}

// The values of Cache-Status, as in RFC 9211.
var (
	statusHit       = []string{"ginshield; hit"}
	statusStored    = []string{"ginshield; fwd=miss; stored"}
	statusLoaded    = []string{"ginshield; fwd=miss"}
	statusCollapsed = []string{"ginshield; fwd=miss; collapsed"}
	statusStale     = []string{"ginshield; fwd=stale"} // under StaleOnError
)

var cacheControlPrivate = []string{"private"}

// noteUnstored sets the Cache-Status of a response that is not stored, with the reason if there is one.
func noteUnstored(header http.Header, obstacle readset.Obstacle) {
	status := statusLoaded
	if obstacle == otherMethod {
		status = []string{"ginshield; fwd=method"}
	} else if obstacle != "" {
		status = []string{"ginshield; fwd=bypass; detail=" + strconv.Quote(string(obstacle))}
	}
	mergeHeader(header, "Cache-Status", status)
}

// cacheStatus returns the Cache-Status of a response that servePage sends.
func (v *visit) cacheStatus(page lookup.Page[*response]) []string {
	switch {
	case page.Layer != lookup.FromDatabase:
		return statusHit
	case v.own == nil:
		return statusCollapsed
	case page.Stale:
		return statusStale
	case page.Stored:
		return statusStored
	}
	return statusLoaded
}

// servePage answers with a response that is stored, or that was fit to be.
func (v *visit) servePage(page lookup.Page[*response]) {
	c, r := v.gin, page.Value
	skipHandlers(c, r.Aborted)
	if v.own != nil && !page.Stale {
		v.own.reportToCaller()
	}
	header := c.Writer.Header()
	encoding := header["Content-Encoding"] // set by an earlier middleware, which is about to apply it
	for _, f := range r.Header {
		mergeHeader(header, f.Name, f.Values)
	}
	mergeHeader(header, "Cache-Status", v.cacheStatus(page))
	if v.route.isPrivate() && header["Cache-Control"] == nil {
		header["Cache-Control"] = cacheControlPrivate
	}
	if r.ETag != nil {
		header["Etag"] = encodedTag(r.ETag, encoding)
	}

	status := r.Status
	if status == http.StatusOK && isConditional(c.Request.Header) {
		status = evaluateConditions(c.Request, header)
	}
	c.Writer.WriteHeader(status)
	switch {
	case status != r.Status: // 304 or 412, which have no body
		for _, name := range []string{"Content-Type", "Content-Length", "Content-Encoding"} {
			delete(header, name)
		}
		c.Writer.WriteHeaderNow()
	case !r.Written: // Gin or an earlier middleware may still add a body
	case c.Request.Method == http.MethodHead && encoding == nil && header["Content-Type"] != nil:
		header["Content-Length"] = []string{strconv.Itoa(len(r.Body))}
		c.Writer.WriteHeaderNow()
	default:
		// A HEAD request comes here too if its headers have to be derived from the body. WriteString is
		// avoided, because middlewares that wrap the writer often forget to override it.
		body := unsafe.Slice(unsafe.StringData(r.Body), len(r.Body))
		_, _ = c.Writer.Write(body) // it fails only if the client has left
	}
}
