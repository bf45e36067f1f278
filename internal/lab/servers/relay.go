package servers

import (
	"io"
	"net"
	"sync/atomic"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// Relay forwards loopback connections, and can go silent like a failed network:
// connections stay open, and one that has lost bytes never speaks again.
type Relay struct {
	Addr   string
	Silent atomic.Bool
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

func (r *Relay) forward(from, to net.Conn, dead *atomic.Bool) {
	defer from.Close()
	defer to.Close()
	_, _ = io.Copy(lossy{to, &r.Silent, dead}, from) // ends when either side closes
}

type lossy struct {
	to           io.Writer
	silent, dead *atomic.Bool
}

func (l lossy) Write(p []byte) (int, error) {
	if l.dead.CompareAndSwap(false, l.silent.Load()); l.dead.Load() {
		return len(p), nil
	}
	return l.to.Write(p)
}
