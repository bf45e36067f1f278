// Package testutil starts real servers on loopback for tests, and connects to them.
//
// A [Server] is a child process that a test can kill, restart or freeze, and that ends with the test. Start in
// server.go. stores.go starts Redis and memcached, gorm.go opens SQLite, and shop.go runs the example. A test that
// asserts how long something waits uses [OnSimulatedClock], in link.go.
//
// The subpackages hold the suites that run on every database.
package testutil

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

// Server is a process that a test started, and that ends with the test.
type Server struct {
	Addr string
	t    testing.TB
	args []string
	log  string
	cmd  *exec.Cmd
}

// Need returns the path of a program on PATH. If there is none, it calls Missing.
func Need(t testing.TB, program, debianPackage string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		Missing(t, program+" is not on PATH: install it, on Debian with `apt-get install "+debianPackage+"`")
	}
	return path
}

// Missing skips a test that lacks a program, or fails it if the environment has CI set.
func Missing(t testing.TB, advice string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatal(advice)
	}
	t.Skip(advice)
}

// Start runs a command and waits until it accepts connections on the port.
func Start(t testing.TB, port string, command ...string) *Server {
	t.Helper()
	s := &Server{Addr: "127.0.0.1:" + port, t: t, args: command, log: filepath.Join(t.TempDir(), "log")}
	t.Cleanup(s.Kill)
	s.Restart()
	return s
}

// Restart kills the process if it runs, and starts it again on the same port.
func (s *Server) Restart() {
	s.t.Helper()
	s.Kill()
	out, err := os.Create(s.log)
	if err != nil {
		s.t.Fatal(err)
	}
	defer out.Close()
	s.cmd = exec.Command(s.args[0], s.args[1:]...)
	s.cmd.Stdout, s.cmd.Stderr = out, out
	if err := s.cmd.Start(); err != nil {
		s.t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if conn, err := net.Dial("tcp", s.Addr); err == nil {
			conn.Close()
			return
		}
	}
	s.t.Fatalf("%s did not start:\n%s", s.args[0], s.Output())
}

// Output returns what the process has printed.
func (s *Server) Output() string {
	out, _ := os.ReadFile(s.log)
	return string(out)
}

// Kill ends the process with SIGKILL.
func (s *Server) Kill() { s.Stop(syscall.SIGKILL) }

// Stop sends the process a signal, waits for it to end, and reports whether its exit status was zero.
func (s *Server) Stop(signal os.Signal) bool {
	if s.cmd == nil || s.cmd.Process == nil {
		return false
	}
	cmd := s.cmd
	s.cmd = nil
	_ = cmd.Process.Signal(signal) // it may have ended by itself
	return cmd.Wait() == nil
}

// Freeze suspends the process with its connections open.
func (s *Server) Freeze() { s.signal(syscall.SIGSTOP) }

// Thaw undoes Freeze.
func (s *Server) Thaw() { s.signal(syscall.SIGCONT) }

func (s *Server) signal(sig os.Signal) {
	if err := s.cmd.Process.Signal(sig); err != nil {
		s.t.Fatal(err)
	}
}

// Eventually polls until holds returns true, and fails the test after 30 seconds. It is for conditions that another
// process or the real clock brings about. The text what completes "timed out waiting until".
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	Within(t, 30*time.Second, what, holds)
}

// Within is Eventually with a limit of the caller's choice.
func Within(t testing.TB, limit time.Duration, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(limit); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}
