package pagecache

import (
	"bufio"
	"errors"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// A recording keeps what its handlers write, until they do something that cannot wait or be stored. Its load then
// ends, and the rest goes to the client of the request that runs them, if there is one.

var errDiscarded = errors.New("pagecache: the response cannot be stored, and no client is waiting for it")

// Header implements http.ResponseWriter.
func (rec *recording) Header() http.Header { return rec.header }

// sentHeader returns the headers that a client would get. Like net/http, it ignores a change after the first write.
func (rec *recording) sentHeader() http.Header {
	if rec.final != nil {
		return rec.final
	}
	return rec.header
}

// WriteHeader implements http.ResponseWriter. Gin calls it once, before the first write.
func (rec *recording) WriteHeader(status int) {
	rec.final = rec.header.Clone()
	if rec.state == sending {
		rec.client().WriteHeader(status)
		rec.client().WriteHeaderNow()
	} else if rec.header["Trailer"] != nil {
		rec.stopBuffering(streamed)
	}
}

// Write implements http.ResponseWriter.
func (rec *recording) Write(p []byte) (int, error) {
	if len(rec.body)+len(p) > rec.run.MaxBytes {
		rec.stopBuffering(readset.TooLarge)
	}
	switch rec.state {
	case buffering:
		rec.body = append(rec.body, p...)
		return len(p), nil
	case sending:
		return rec.client().Write(p)
	default:
		return 0, errDiscarded
	}
}

// Flush implements http.Flusher.
func (rec *recording) Flush() {
	if rec.stopBuffering(streamed) == sending {
		rec.client().Flush()
	}
}

// CloseNotify implements http.CloseNotifier, with which Gin's Stream begins.
func (rec *recording) CloseNotify() <-chan bool {
	if rec.stopBuffering(streamed) == sending {
		return rec.client().CloseNotify()
	}
	gone := make(chan bool)
	close(gone)
	return gone
}

// Hijack implements http.Hijacker.
func (rec *recording) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if rec.stopBuffering(hijacked) == sending {
		return rec.client().Hijack()
	}
	return nil, nil, errDiscarded
}

// Unwrap lets an http.ResponseController set the client's deadlines.
func (rec *recording) Unwrap() http.ResponseWriter {
	if !rec.run.Attended {
		return nil
	}
	return rec.client()
}

func (rec *recording) client() gin.ResponseWriter { return rec.visit.gin.Writer }

// stopBuffering gives up on storing the response, and returns the new state.
func (rec *recording) stopBuffering(obstacle readset.Obstacle) state {
	switch {
	case rec.state != buffering:
	case rec.run.Attended && rec.suitsCaller():
		rec.run.Release(rec.visit.Context, obstacle)
		rec.showCaller()
		rec.startSending(obstacle)
	default:
		rec.run.Abandon(obstacle)
		rec.state = discarding
	}
	return rec.state
}

// startSending gives the client what has been recorded.
func (rec *recording) startSending(obstacle readset.Obstacle) {
	client := rec.client()
	for name, values := range rec.sentHeader() {
		mergeHeader(client.Header(), name, values)
	}
	noteUnstored(client.Header(), obstacle)
	client.WriteHeader(rec.writer.Status())
	if len(rec.body) > 0 {
		_, _ = client.Write(rec.body) // a client that has left fails the next write too
	} else if rec.final != nil {
		client.WriteHeaderNow()
	}
	rec.state, rec.header, rec.body = sending, client.Header(), nil
}

// releasingWriter frees a slot when its handler starts on the response, so that a slow client does not hold one.
type releasingWriter struct {
	gin.ResponseWriter
	release func()
}

func (w releasingWriter) Write(p []byte) (int, error) {
	w.release()
	return w.ResponseWriter.Write(p)
}

func (w releasingWriter) WriteString(s string) (int, error) {
	w.release()
	return w.ResponseWriter.WriteString(s)
}

func (w releasingWriter) Flush() {
	w.release()
	w.ResponseWriter.Flush()
}

func (w releasingWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.release()
	return w.ResponseWriter.Hijack()
}

func (w releasingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
