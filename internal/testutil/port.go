package testutil

import (
	"math/rand/v2"
	"net"
	"strconv"
	"testing"
)

const (
	// The ports of servers lie below the ephemeral range, so no outgoing connection can take one while its server
	// is starting, or has been killed.
	firstPort = 12_000
	// busOffset is what a node of a Redis Cluster adds to its port, for the port on which nodes talk to each other.
	busOffset = 10_000
)

// FreePort returns a loopback port that nothing listens on, and that no other test gets until this one has ended,
// even in another process. The port of its Cluster bus is free too.
func FreePort(t testing.TB) string {
	t.Helper()
	for range 1000 {
		port := firstPort + rand.IntN(busOffset)
		// The UDP port with the same number is the reservation, since the TCP port must stay free for the server.
		reservation, err := net.ListenPacket("udp", loopback(port))
		if err != nil {
			continue
		}
		t.Cleanup(func() { reservation.Close() })
		if isFree(port) && isFree(port+busOffset) {
			return strconv.Itoa(port)
		}
	}
	t.Fatal("no port on 127.0.0.1 is free")
	return ""
}

// isFree asks by connecting. A listener that was opened to ask could linger in a process that is being started.
func isFree(port int) bool {
	conn, err := net.Dial("tcp", loopback(port))
	if err == nil {
		conn.Close()
	}
	return err != nil
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
