package servers

import (
	"bytes"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// Relay forwards loopback connections, like a network that can be slow or can fail.
type Relay struct {
	Addr string
	// While Silent is set, the relay drops all bytes and keeps connections open. A connection that has lost bytes
	// stays silent for good.
	Silent    atomic.Bool
	roundTrip atomic.Int64
}

// NewRelay starts a relay to a server that the test started.
func NewRelay(t testing.TB, target string) *Relay {
	listener := cachetest.Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	r := &Relay{Addr: listener.Addr().String()}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				client.Close()
				continue
			}
			dead := new(atomic.Bool)
			go r.forward(client, server, dead)
			go r.forward(server, client, dead)
		}
	}()
	return r
}

// Delay sets the time that the relay adds to each later round trip, half in each direction.
func (r *Relay) Delay(roundTrip time.Duration) { r.roundTrip.Store(int64(roundTrip)) }

type packet struct {
	data []byte
	due  time.Time
}

// wire is one direction of a connection.
type wire struct {
	relay   *Relay
	dead    *atomic.Bool
	packets chan packet
}

func (r *Relay) forward(from, to net.Conn, dead *atomic.Bool) {
	defer to.Close()
	w := wire{r, dead, make(chan packet, 1024)}
	go func() {
		defer close(w.packets)
		_, _ = io.Copy(w, from) // ends when either side closes
	}()
	for p := range w.packets {
		sleepUntil(p.due)
		_, _ = to.Write(p.data) // the other direction sees a closed connection too
	}
}

// sleepUntil makes a short wait exact to a tenth of a millisecond, where time.Sleep may add a whole one.
// A long wait avoids the system call, since other goroutines may have to wait 10 ms for its processor.
func sleepUntil(due time.Time) {
	if left := time.Until(due); left > 5*time.Millisecond {
		time.Sleep(left)
	}
	for left := time.Until(due); left > 0; left = time.Until(due) {
		length := syscall.NsecToTimespec(int64(left))
		_ = syscall.Nanosleep(&length, nil) // a signal may end it early
	}
}

func (w wire) Write(p []byte) (int, error) {
	w.dead.CompareAndSwap(false, w.relay.Silent.Load())
	if !w.dead.Load() {
		w.packets <- packet{bytes.Clone(p), time.Now().Add(time.Duration(w.relay.roundTrip.Load()) / 2)}
	}
	return len(p), nil
}
