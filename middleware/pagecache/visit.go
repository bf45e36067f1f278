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

// This file holds the rule that keeps callers apart. A visit's key and its Render take the same parts of the
// request, so that a handler can see nothing which is not in the key. Change them together.

// visit is one try at answering a request. As a context it has the values of the request's and of Gin's.
type visit struct {
	context.Context
	gin   *gin.Context
	route *route
	vary  *headerNames // those that the handlers may see
	own   *recording   // nil unless the handlers have run for this request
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

// getKey and setKey take the method of a Gin context, whose keys are only strings before version 1.11.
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

// key leaves out the context values, which package lookup adds.
func (v *visit) key() lookup.PageKey {
	c, request := v.gin, v.gin.Request
	text := append(make([]byte, 0, 256), request.URL.Path...)
	text = strconv.AppendBool(text, request.TLS != nil)
	text = binary.AppendUvarint(text, uint64(c.Writer.Status()))
	text = appendTexts(text, request.Host, request.URL.RawPath, request.URL.RawQuery)
	text = appendTexts(text, c.Writer.Header()["Content-Type"]...) // Gin's renderers keep one that is set
	text = binary.AppendUvarint(text, uint64(len(c.Params)))
	for _, param := range c.Params { // which a middleware may have changed
		text = appendTexts(text, param.Key, param.Value)
	}
	for _, name := range *v.vary {
		if values := request.Header[name]; len(values) > 0 {
			text = appendTexts(appendTexts(text, name), values...)
		}
	}
	return lookup.PageKey{Text: string(text), Shown: len(request.URL.Path)}
}

// appendTexts adds a list in such a way that no other gives the same bytes.
func appendTexts(b []byte, texts ...string) []byte {
	b = binary.AppendUvarint(b, uint64(len(texts)))
	for _, text := range texts {
		b = replay.AppendText(b, text)
	}
	return b
}

// Render implements lookup.Visit.
func (v *visit) Render() func(*lookup.Run) lookup.Rendered[*response] {
	c := v.gin
	request, ch, params := v.anonymousRequest(), chainOf(c), slices.Clone(c.Params)
	status, contentType := c.Writer.Status(), slices.Clone(c.Writer.Header()["Content-Type"])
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
