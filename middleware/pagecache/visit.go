package pagecache

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// This file holds the rule that keeps callers apart. The methods key and Render take the same parts of the
// request, so that a handler can see nothing that is not in the key. Change them together.

// visit is one attempt to answer a request. It is also a context.Context, with the values of both the Gin
// context and the request's context.
type visit struct {
	context.Context
	gin   *gin.Context
	route *route
	vary  *headerNames // the request headers that are in the key, and that the handlers may see
	own   *recording   // the run of the handlers on this request's goroutine, or nil
}

// Value implements context.Context.
func (v *visit) Value(key any) any {
	if key == gin.ContextKey {
		return v.gin
	}
	if value := getKey(v.gin.Get, key); value != nil {
		return value
	}
	return v.Context.Value(key)
}

// getKey and setKey call a Gin context's Get and Set with a key of any type. They are generic because Gin's
// keys are strings before version 1.11, and of any type from then on.
func getKey[K comparable](get func(K) (any, bool), key any) (value any) {
	if typed, fits := key.(K); fits {
		value, _ = get(typed)
	}
	return value
}

func setKey[K comparable](set func(K, any), key, value any) {
	if typed, fits := key.(K); fits {
		set(typed, value)
	}
}

// key returns the part of the response's key that comes from the request. Package lookup adds the context
// values.
func (v *visit) key() lookup.PageKey {
	c, request := v.gin, v.gin.Request
	text := append(make([]byte, 0, 256), request.URL.Path...)
	text = strconv.AppendBool(text, request.TLS != nil)
	text = binary.AppendUvarint(text, uint64(c.Writer.Status()))
	text = appendTexts(text, request.Host, request.URL.RawPath, request.URL.RawQuery)
	text = appendTexts(text, c.Writer.Header()["Content-Type"]...) // Gin's renderers keep an earlier Content-Type
	text = binary.AppendUvarint(text, uint64(len(c.Params)))
	for _, param := range c.Params { // a middleware may have changed them, so the path is not enough
		text = appendTexts(text, param.Key, param.Value)
	}
	for _, name := range *v.vary {
		if values := request.Header[name]; len(values) > 0 {
			text = appendTexts(appendTexts(text, name), values...)
		}
	}
	return lookup.PageKey{Text: string(text), Shown: len(request.URL.Path)}
}

// appendTexts appends a list of texts with their count and lengths, so that no two lists give the same bytes.
func appendTexts(b []byte, texts ...string) []byte {
	b = binary.AppendUvarint(b, uint64(len(texts)))
	for _, text := range texts {
		b = replay.AppendText(b, text)
	}
	return b
}

// Render implements lookup.Visit. It copies the parts of the request that the handlers may see, since the
// function that it returns may run after the request has ended.
func (v *visit) Render() func(*lookup.Run) lookup.Rendered[*response] {
	c := v.gin
	request := v.anonymousRequest()
	ch := chainOf(c)
	params := slices.Clone(c.Params)
	status := c.Writer.Status()
	contentType := slices.Clone(c.Writer.Header()["Content-Type"])
	earlierVary := earlierVaryOf(c.Writer.Header())
	return func(run *lookup.Run) lookup.Rendered[*response] {
		rec := newRecording(v, run, ch, request)
		rec.earlierVary = earlierVary
		rec.context.Params = slices.Clone(params)
		rec.context.Status(status)
		if contentType != nil {
			rec.header["Content-Type"] = slices.Clone(contentType)
		}
		return rec.render()
	}
}

// anonymousRequest returns a GET request that has only those parts of the caller's request that are in the
// key.
func (v *visit) anonymousRequest() *http.Request {
	from := v.gin.Request
	request := &http.Request{
		Method: http.MethodGet, Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Host: from.Host,
		URL:    &url.URL{Path: from.URL.Path, RawPath: from.URL.RawPath, RawQuery: from.URL.RawQuery},
		Header: http.Header{}, Body: http.NoBody,
	}
	request.RequestURI = request.URL.RequestURI()
	if from.TLS != nil {
		request.TLS = &tls.ConnectionState{HandshakeComplete: true} // without the client's certificate
	}
	for _, name := range *v.vary {
		if values := from.Header[name]; len(values) > 0 {
			request.Header[name] = slices.Clone(values)
		}
	}
	return request
}
