package soak

import (
	"encoding/json"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const instances = 3

// fleet is the processes, their servers, and the means to harm them.
type fleet struct {
	t       *testing.T
	random  *rand.Rand
	dir     string
	shared  *shared
	connect func() gorm.Dialector
	truth   *gorm.DB
	redis   *servers.Sentinel
	// relays carry the first instance's connections, by the server's address.
	relays    map[string]*servers.Relay
	processes [instances]*process
	// All processes write to one log, whose end is shown if the test fails.
	logFile *os.File
	log     *slog.Logger
}

func newFleet(t *testing.T, random *rand.Rand) *fleet {
	f := &fleet{
		t:       t,
		random:  random,
		dir:     t.TempDir(),
		connect: testutil.SQLite(t),
		relays:  map[string]*servers.Relay{},
	}
	f.truth = testutil.Connect(t, f.connect(), gorm.Config{})
	cachetest.Seed(t, f.truth, 8)
	cachetest.Check(t, cacheaside.InstallJournal(f.truth))

	f.redis = servers.NewSentinel(t, time.Hour) // so that a failover is a fault of its own
	for _, addr := range []string{f.redis.Master.Addr, f.redis.Replica.Addr} {
		f.relays[addr] = servers.NewRelay(t, addr)
	}
	f.logFile = cachetest.Must(os.OpenFile(filepath.Join(f.dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	f.log = slog.New(slog.NewTextHandler(f.logFile, nil))
	t.Cleanup(f.closeLog)

	f.shared = mapShared(t, f.sharedPath())
	f.shared.newBucket()
	for n := range instances {
		f.start(n)
	}
	f.awaitRecovery()
	return f
}

func (f *fleet) sharedPath() string { return filepath.Join(f.dir, "shared") }

func (f *fleet) closeLog() {
	f.logFile.Close()
	if f.t.Failed() {
		lines := strings.SplitAfter(string(cachetest.Must(os.ReadFile(f.logFile.Name()))), "\n")
		f.t.Log("the end of the log:\n" + strings.Join(lines[max(0, len(lines)-200):], ""))
	}
}

func (f *fleet) start(n int) {
	in := instance{
		Number:   n,
		Shared:   f.sharedPath(),
		DSN:      f.connect().(*sqlite.Dialector).DSN,
		Sentinel: f.redis.Addr,
		Relays:   map[string]string{},
	}
	for addr, relay := range f.relays {
		if n == 0 {
			in.Relays[addr] = relay.Addr
		}
	}
	p := &process{t: f.t, cmd: exec.Command(os.Args[0], "-test.run", "TestInstanceProcess")}
	p.cmd.Env = append(os.Environ(), "INSTANCE="+string(cachetest.Must(json.Marshal(in))))
	p.cmd.Stdout, p.cmd.Stderr = f.logFile, f.logFile
	p.stdin = cachetest.Must(p.cmd.StdinPipe())
	f.shared.Healthy[n].Store(false)
	cachetest.Check(f.t, p.cmd.Start())
	f.t.Cleanup(func() { _ = p.cmd.Process.Kill() }) // it has usually ended
	f.processes[n] = p
}

func (f *fleet) awaitRecovery() {
	for n := range instances {
		testutil.Eventually(f.t, "each instance is on Redis", f.shared.Healthy[n].Load)
	}
}

func (f *fleet) stop() {
	for _, p := range f.processes {
		p.stdin.Close()
		cachetest.Check(f.t, p.cmd.Wait())
	}
}

// process runs an instance until its standard input is closed.
type process struct {
	t     *testing.T
	cmd   *exec.Cmd
	stdin io.Closer
}

func (p *process) signal(s os.Signal) { cachetest.Check(p.t, p.cmd.Process.Signal(s)) }

func (p *process) kill() {
	p.signal(os.Kill)
	_ = p.cmd.Wait()
	if p.cmd.ProcessState.Exited() {
		p.t.Fatal("an instance had ended by itself")
	}
}
