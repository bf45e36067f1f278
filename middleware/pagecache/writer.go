package pagecache

import (
	"bufio"
	"errors"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// A recording buffers what its handlers write, until they do something that cannot wait or be stored, such as
// a flush or a body that is too large. The load then ends. The rest of the response goes to the client of the
// request that runs the handlers, or is discarded if there is no such request or the response does not suit
// it.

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
	rec.stopBuffering(streamed)
	if rec.state == sending {
		rec.client().Flush()
	}
}

// CloseNotify implements http.CloseNotifier. Gin's Context.Stream calls it first, so it marks the start of a
// stream.
func (rec *recording) CloseNotify() <-chan bool {
	rec.stopBuffering(streamed)
	if rec.state == sending {
		return rec.client().CloseNotify()
	}
	gone := make(chan bool)
	close(gone)
	return gone
}

// Hijack implements http.Hijacker.
func (rec *recording) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	rec.stopBuffering(hijacked)
	if rec.state == sending {
		return rec.client().Hijack()
	}
	return nil, nil, errDiscarded
}

// Unwrap lets an http.ResponseController set the client's deadlines.
func (rec *recording) Unwrap() http.ResponseWriter {
	if !rec.run.OnRequestGoroutine {
		return nil
	}
	return rec.client()
}

func (rec *recording) client() gin.ResponseWriter { return rec.visit.gin.Writer }

// stopBuffering gives up on storing the response, and moves the recording to the state sending or discarding.
// It does nothing if the recording is in one of those already.
func (rec *recording) stopBuffering(obstacle readset.Obstacle) {
	switch {
	case rec.state != buffering:
	case rec.run.OnRequestGoroutine && rec.suitsCaller():
		rec.run.Release(rec.visit.Context, obstacle)
		rec.showCaller()
		rec.startSending(obstacle)
	default:
		rec.run.Abandon(obstacle)
		rec.state = discarding
	}
}

// startSending sends the client what has been buffered, and directs later writes to the client.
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
	rec.state = sending
	rec.header = client.Header()
	rec.body = nil
}

// releasingWriter frees a load slot as soon as the handler starts to send its response, so that a slow client
// does not hold the slot.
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
