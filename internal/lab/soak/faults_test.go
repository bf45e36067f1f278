package soak

import (
	"context"
	"math"
	"syscall"
	"time"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type fault struct {
	name  string
	begin func(*fleet) (end func())
}

var none = fault{"no fault", func(*fleet) func() { return func() {} }}

var redisFaults = []fault{
	none,
	{"Redis frozen", func(f *fleet) func() {
		f.redis.Master.Freeze()
		return f.redis.Master.Thaw
	}},
	{"Redis killed", losing(1, func(f *fleet) func() {
		if f.random.IntN(2) == 0 { // or else it starts from an older snapshot, or from none
			f.command("save")
		}
		f.redis.Master.Kill()
		return func() { f.redis.Master.Restart(); f.redis.Replicate() }
	})},
	{"failover after a crash", losing(1, func(f *fleet) func() {
		f.redis.Master.Kill()
		f.redis.FailOver()
		return func() { f.redis.Replica.Restart(); f.redis.Replicate() }
	})},
	{"planned failover", losing(2, func(f *fleet) func() { // for a while there are two masters
		f.redis.FailOver()
		return f.redis.Replicate
	})},
	{"flush", losing(2, func(f *fleet) func() {
		f.command("flushall")
		return func() { f.command("flushall") }
	})},
	{"eviction", losing(math.MaxInt32, func(f *fleet) func() {
		policies := []string{"allkeys-random", "allkeys-lru", "volatile-random"}
		f.command("config", "set", "maxmemory-policy", policies[f.random.IntN(3)])
		f.command("config", "set", "maxmemory", "6mb")
		for range 5 { // the DEL lets the script go on when eviction cannot free enough
			const fill = "redis.call('del', 'junk') for i = 1, 200 do " +
				"redis.call('set', 'junk' .. ARGV[1] .. i, string.rep('x', 10000), 'ex', 10) end return 1"
			f.command("eval", fill, 0, f.random.Int64())
			f.wait(0, 200*time.Millisecond)
		}
		return func() { f.command("config", "set", "maxmemory", "0") }
	})},
}

var instanceFaults = []fault{
	none,
	{"writer killed", func(f *fleet) func() {
		n := f.random.IntN(instances)
		f.processes[n].kill()
		return func() { f.start(n) }
	}},
	{"writer frozen", func(f *fleet) func() {
		p := f.processes[f.random.IntN(instances)]
		p.signal(syscall.SIGSTOP)
		return func() { p.signal(syscall.SIGCONT) }
	}},
	{"cut link", func(f *fleet) func() {
		f.setLink(true, 0)
		return func() { f.setLink(false, 0) }
	}},
	{"slow link", func(f *fleet) func() {
		f.setLink(false, time.Duration(30+f.random.IntN(150))*time.Millisecond)
		return func() { f.setLink(false, 0) }
	}},
}

// losing wraps a fault in which Redis loses data a number of times. It relaxes the checks as the manual allows:
// writes get a lag, and each loss may refill the bucket.
func losing(times int64, begin func(*fleet) func()) func(*fleet) func() {
	return func(f *fleet) func() {
		f.shared.LossUntil.Store(math.MaxInt64)
		f.shared.bucket().losses.Add(times)
		time.Sleep(lag / 2) // since the writes just before the loss are among those that it can lose
		end := begin(f)
		return func() {
			end()
			f.shared.LossUntil.Store(time.Now().Add(lag).UnixNano())
			time.Sleep(lag)
		}
	}
}

func (f *fleet) command(args ...any) {
	cachetest.Check(f.t, f.redis.Master.Admin.Do(context.Background(), args...).Err())
}

func (f *fleet) setLink(cut bool, roundTrip time.Duration) {
	for _, relay := range f.relays {
		relay.Silent.Store(cut)
		relay.Delay(roundTrip)
	}
}
