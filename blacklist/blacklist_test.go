package blacklist

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, testutil.ClientGoroutines()...) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func open(t *testing.T, rdb *redis.Client, opts Options) *Blacklist {
	opts.Logger = testutil.Quiet
	if opts.Budget == 0 {
		opts.Budget = testutil.Patient
	}
	b := must(New(rdb, opts))
	t.Cleanup(func() { b.Close() })
	return b
}

func onEither(t *testing.T, test func(t *testing.T, rdb *redis.Client)) {
	t.Run("in process", func(t *testing.T) { test(t, nil) })
	t.Run("redis", func(t *testing.T) { test(t, testutil.Client(t, testutil.Redis(t).Addr)) })
}

func subject(text string) Subject { return must(ParseSubject(text)) }

// banned returns those of the subjects that are banned, joined by spaces.
func banned(b *Blacklist, subjects string) string {
	return strings.Join(slices.DeleteFunc(strings.Fields(subjects), func(s string) bool {
		_, is := b.Check(subject(s))
		return !is
	}), " ")
}

func wantBanned(t *testing.T, b *Blacklist, among, want string) {
	t.Helper()
	if got := banned(b, among); got != want {
		t.Errorf("banned: %q, want %q", got, want)
	}
}

func awaitBanned(t *testing.T, b *Blacklist, among, want string) {
	t.Helper()
	testutil.Eventually(t, "the banned are "+want, func() bool { return banned(b, among) == want })
}

func strike(b *Blacklist, s string, times int) {
	for range times {
		b.Strike(subject(s), "abuse")
	}
}

func TestSubjects(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"::ffff:203.0.113.9":            "203.0.113.9",
		"2001:DB8:0:0::1":               "2001:db8::1",
		"fe80::1%eth0":                  "fe80::1",
		"198.51.100.77/24":              "198.51.100.0/24",
		"203.0.113.7/32":                "203.0.113.7",
		"::ffff:10.0.0.0/104":           "10.0.0.0/8",
		"user:a:{b} c":                  "user:a:{b} c",
		"user:7 ":                       "user:7",
		"user:8\u200b":                  "user:8",
		"\u00a0USER : Bob\n":            "user:Bob",
		`User"7 "`:                      `user"7 "`,
		`user"7"`:                       "user:7",
		" 010.000.000.000 / 255.0.0.0 ": "10.0.0.0/8",
	} {
		if got := subject(text).String(); got != want {
			t.Errorf("%q: got %q", text, got)
		}
	}
	seen := map[Subject]bool{subject("203.0.113.9"): true}
	for _, id := range []string{
		"203.0.113.9", "7", "7 ", " 7", " ", `"7 "`, `7" `, "a\nb", "a\nc", "\xff",
		strings.Repeat("x", 1<<20), strings.Repeat("x", 1<<20+1), User("a\nb").String(),
	} {
		s := User(id)
		isShortLine := len(s.String()) <= 140 && !strings.Contains(s.String(), "\n")
		readsBack := subject(s.String()) == s && must(parseField(s.field())) == s
		if seen[s] || !isShortLine || !readsBack {
			t.Errorf("user %.20q is %q", id, s)
		}
		seen[s] = true
	}
	for _, text := range []string{"", "user:", "user: ", "bob", "192.0.2.77/2", "10.0.0.0/33", "10.0.0.256"} {
		if _, err := ParseSubject(text); err == nil || !strings.Contains(err.Error(), `"`+text+`"`) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestBansEndAndAreCleanedUp(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := open(t, nil, Options{Allowlist: []string{"10.1.1.1"}})
		must(b.Ban(t.Context(), subject("10.0.0.0/8"), time.Hour, "range"))
		must(b.Ban(t.Context(), subject("10.0.0.1"), time.Second, "inside it"))
		must(b.Ban(t.Context(), subject("user:7"), Permanent, "fraud"))
		const all = "10.0.0.1 10.1.1.1 11.0.0.1 user:7 user:8"
		if ban, _ := b.Check(subject("10.0.0.1")); ban.Reason != "range" {
			t.Errorf("not the ban that lasts longest: %+v", ban)
		}
		time.Sleep(2 * time.Second)
		wantBanned(t, b, all, "10.0.0.1 user:7")
		listed := slices.Collect(b.All())
		if len(listed) != 2 || listed[0].Reason != "range" || !listed[1].Until.IsZero() {
			t.Errorf("%+v", listed)
		}
		time.Sleep(2 * time.Hour)
		wantBanned(t, b, all, "user:7")
		if records, _ := b.mirror.snapshot(); len(records) != 1 {
			t.Errorf("left in memory: %v", records)
		}
	})
}

func TestBanTellsWhatItReplaced(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := open(t, nil, Options{})
		ban := func(duration time.Duration, reason string) *Ban {
			return must(b.Ban(t.Context(), User("7"), duration, reason)).Replaced
		}
		first := ban(Permanent, "fraud")
		second := ban(time.Minute, "spam")
		time.Sleep(time.Minute)
		third := ban(time.Minute, "")
		if first != nil || third != nil || *second != (Ban{Subject: User("7"), Reason: "fraud"}) {
			t.Error(first, second, third)
		}
	})
}

func TestStatsCountsBansInForceWithoutCopyingThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := open(t, nil, Options{AutoBan: AutoBan{Strikes: 1, Duration: 3 * time.Second}})
		for i := range 5000 {
			must(b.Ban(t.Context(), User(fmt.Sprint(i%1000)), time.Duration(1+i/1000+i%2)*time.Second, ""))
		}
		strike(b, "10.0.0.1", 1)
		must(0, b.Unban(t.Context(), User("1")))
		if n := testing.AllocsPerRun(10, func() { b.Stats() }); n != 0 || len(b.mirror.endings) > 2002 {
			t.Errorf("%v allocations, %d endings", n, len(b.mirror.endings))
		}
		for second, want := range []string{"999 1", "999 1", "999 1", "999 0", "999 0", "499 0", "0 0"} {
			if s := b.Stats(); fmt.Sprint(s.Manual, s.Automatic) != want {
				t.Errorf("after %d s: %+v", second, s)
			}
			time.Sleep(time.Second)
		}
	})
}

func TestExpiredRecordsLeaveRedis(t *testing.T) {
	t.Parallel()
	rdb := testutil.Client(t, testutil.AnyRedis(t))
	r := open(t, rdb, Options{}).syncer
	must(r.save("user:old", record{version: 1, kind: automatic, until: time.Now().Add(-time.Hour).UnixMilli()}))
	must(r.save("user:live", record{version: 1, kind: manual}))
	r.sweep()
	fields := slices.Sorted(slices.Values(must(rdb.HKeys(t.Context(), r.recordsKey()).Result())))
	if !slices.Equal(fields, []string{epochField, "user:live"}) || len(testutil.Keys(t, rdb, "*:automatic")) > 0 {
		t.Errorf("left: %q", fields)
	}
}

func TestEscalationAndForgetting(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var lengths []time.Duration
		b := open(t, nil, Options{
			AutoBan: AutoBan{Strikes: 3, Duration: time.Minute, MaxDuration: 5 * time.Minute, ForgetAfter: time.Hour},
			OnBan:   func(ban Ban) { lengths = append(lengths, time.Until(ban.Until)) },
		})
		for range 3 { // never three within one window
			strike(b, "user:1", 2)
			time.Sleep(time.Minute)
		}
		for _, quiet := range []time.Duration{10, 10, 10, 10, 70, 10} {
			strike(b, "user:1", 50)
			time.Sleep(quiet * time.Minute)
		}
		if got := fmt.Sprint(lengths); got != "[1m0s 2m0s 4m0s 5m0s 5m0s 1m0s]" {
			t.Error(got)
		}
	})
}

func TestStrikesAddUpAcrossInstancesAndEscalate(t *testing.T) {
	t.Parallel()
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	made := make(chan Ban, 10)
	opts := Options{
		AutoBan: AutoBan{Strikes: 6, Duration: time.Hour, MaxDuration: 3 * time.Hour},
		OnBan:   func(ban Ban) { made <- ban },
	}
	a, b := open(t, rdb, opts), open(t, rdb, opts)
	offend := func(want time.Duration) {
		t.Helper()
		strike(a, "user:1", 3)
		strike(b, "user:1", 3)
		if got := time.Until((<-made).Until).Round(time.Hour); got != want {
			t.Errorf("banned for %v, want %v", got, want)
		}
		awaitBanned(t, a, "user:1", "user:1")
		awaitBanned(t, b, "user:1", "user:1")
		// Cut the ban short, leaving the offender's level.
		shortBan := record{kind: manual, until: time.Now().UnixMilli() + 200}
		must(a.syncer.save("user:1", shortBan.stampedAfter(record{})))
		awaitBanned(t, a, "user:1", "")
		awaitBanned(t, b, "user:1", "")
	}
	offend(time.Hour)
	offend(2 * time.Hour)
	offend(3 * time.Hour)
	key := a.syncer.keys("user:1")[5]
	if ttl := rdb.TTL(t.Context(), key).Val().Round(time.Hour); ttl != 27*time.Hour || len(made) > 0 {
		t.Errorf("remembered for %v; %d more hook calls", ttl, len(made))
	}
}

func TestAutomaticBansYieldToOperators(t *testing.T) {
	t.Parallel()
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		b := open(t, rdb, Options{AutoBan: AutoBan{Strikes: 3, MaxBans: 2}, Allowlist: []string{"2001:db8::1"}})
		must(b.Ban(t.Context(), subject("user:manual"), Permanent, ""))
		for _, s := range []string{"user:manual", "2001:db8::/64", "user:1", "user:2", "user:3"} {
			strike(b, s, 3)
		}
		awaitBanned(t, b, "user:manual 2001:db8::2 user:1 user:2 user:3", "user:manual user:1 user:2")
		if ban, _ := b.Check(subject("user:manual")); !ban.Until.IsZero() {
			t.Errorf("no longer permanent: %+v", ban)
		}
		testutil.Eventually(t, "the cap is counted", func() bool { return b.Stats().Capped == 1 })

		must(0, b.Unban(t.Context(), subject("user:1")))
		strike(b, "user:1", 2)
		must(0, b.Unban(t.Context(), subject("user:1")))
		strike(b, "user:1", 2)
		if rdb != nil {
			b.strikes.sendQueued()
		}
		wantBanned(t, b, "user:1", "")
	})
}

func TestBanHoldsEverywhereWithinASecond(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		opts := Options{Budget: testutil.DefaultBudget, AutoBan: AutoBan{Strikes: 1}}
		a, b := open(t, connect().Client, opts), open(t, link.Client, opts)
		const all = "user:1 user:2 10.0.0.1"
		must(a.Ban(t.Context(), subject("user:1"), time.Hour, ""))
		strike(a, "user:2", 1)
		must(a.Import(t.Context(), "list", strings.NewReader("10.0.0.1")))
		wantBanned(t, a, all, all)
		time.Sleep(time.Second)
		if trips := link.RoundTrips(func() { wantBanned(t, b, all, all) }); trips != 0 {
			t.Errorf("three checks made %d round trips", trips)
		}
		must(0, a.Unban(t.Context(), subject("user:1")))
		time.Sleep(time.Second)
		wantBanned(t, b, all, "user:2 10.0.0.1")
	})
}

func TestFrozenRedisCostsOneBudgetAndThenNothing(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		link := connect()
		opts := Options{Budget: testutil.DefaultBudget, AutoBan: AutoBan{Strikes: 1}}
		a, b := open(t, link.Client, opts), open(t, connect().Client, opts)
		link.CheckBudget(t, func() { strike(a, "user:1", 1) }, func() { strike(a, "user:2", 1) })
		wantBanned(t, b, "user:1 user:2", "user:1 user:2")
	})
}

func TestBansOutliveRedisData(t *testing.T) {
	t.Parallel()
	losses := map[string]func(*testutil.Server, *redis.Client){
		"restart": func(s *testutil.Server, _ *redis.Client) { s.Restart() },
		"flush":   func(_ *testutil.Server, rdb *redis.Client) { rdb.FlushAll(t.Context()) },
		"evicted records": func(_ *testutil.Server, rdb *redis.Client) {
			rdb.Del(t.Context(), "ginshield:{bans}:records")
		},
		"evicted list": func(_ *testutil.Server, rdb *redis.Client) {
			rdb.Del(t.Context(), testutil.Keys(t, rdb, "*:list:*")...)
		},
	}
	const all = "user:1 10.0.0.1"
	for name, lose := range losses {
		t.Run(name, func(t *testing.T) {
			server := testutil.Redis(t)
			rdb := testutil.Client(t, server.Addr)
			a := open(t, rdb, Options{})
			must(a.Ban(t.Context(), subject("user:1"), Permanent, ""))
			must(a.Import(t.Context(), "list", strings.NewReader("10.0.0.0/8")))
			lose(server, rdb)
			awaitBanned(t, open(t, rdb, Options{}), all, all)
			wantBanned(t, a, all, all)
		})
	}
}

func TestOlderSnapshotResurrectsNoBan(t *testing.T) {
	t.Parallel()
	server := testutil.Redis(t)
	rdb := testutil.Client(t, server.Addr)
	a := open(t, rdb, Options{})
	must(a.Ban(t.Context(), subject("user:lifted"), Permanent, ""))
	must(rdb.Save(t.Context()).Result())
	must(0, a.Unban(t.Context(), subject("user:lifted")))
	must(a.Ban(t.Context(), subject("user:later"), Permanent, ""))
	server.Restart()
	awaitBanned(t, open(t, rdb, Options{}), "user:lifted user:later", "user:later")
	wantBanned(t, a, "user:lifted user:later", "user:later")
}

func TestChangesDuringAnOutageHoldLocallyAndSpreadLater(t *testing.T) {
	t.Parallel()
	server := testutil.Redis(t)
	opts := Options{Budget: 300 * time.Millisecond, AutoBan: AutoBan{Strikes: 2}}
	a, b := open(t, testutil.Client(t, server.Addr), opts), open(t, testutil.Client(t, server.Addr), opts)
	server.Freeze()
	_, banErr := a.Ban(t.Context(), subject("user:1"), Permanent, "")
	_, importErr := a.Import(t.Context(), "list", strings.NewReader("10.0.0.1"))
	if !errors.Is(banErr, ErrNotStored) || !errors.Is(importErr, ErrNotStored) {
		t.Errorf("got %v and %v", banErr, importErr)
	}
	strike(b, "user:1", 2) // b has not heard of the permanent ban
	strike(a, "user:2", 2)
	const all = "user:1 user:2 10.0.0.1"
	wantBanned(t, a, all, all)
	server.Thaw()
	awaitBanned(t, b, all, all)
	testutil.Eventually(t, "the permanent ban wins", func() bool {
		ban, _ := b.Check(subject("user:1"))
		return !ban.Automatic
	})
}

func TestImportReplacesOnlyItsOwnSource(t *testing.T) {
	t.Parallel()
	onEither(t, func(t *testing.T, rdb *redis.Client) {
		a := open(t, rdb, Options{})
		b := a
		if rdb != nil {
			b = open(t, rdb, Options{})
		}
		load := func(source, list string) { must(a.Import(t.Context(), source, strings.NewReader(list))) }
		const all = "10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4"
		must(a.Ban(t.Context(), subject("10.0.0.1"), Permanent, ""))
		load("one", "10.0.0.1\n10.0.0.2\n10.0.0.3")
		load("two", "10.0.0.2")
		load("one", "10.0.0.4\n2001:db8::/32")
		awaitBanned(t, b, all, "10.0.0.1 10.0.0.2 10.0.0.4")

		_, err := a.Import(t.Context(), "one", strings.NewReader("10.0.0.3\n\n10.0.0.300"))
		if err == nil || !strings.Contains(err.Error(), `line 3: "10.0.0.300"`) {
			t.Errorf("got %v", err)
		}
		var exported strings.Builder
		must(0, b.Export("one", &exported))
		if exported.String() != "10.0.0.4\n2001:db8::/32\n" {
			t.Errorf("exported %q", exported.String())
		}

		must(0, a.Unban(t.Context(), subject("10.0.0.4")))
		must(0, a.RemoveSource(t.Context(), "two"))
		awaitBanned(t, b, all+" 2001:db8::1", "10.0.0.1 2001:db8::1")

		load("one", "10.0.0.2\n10.0.0.3\n10.0.0.4")
		awaitBanned(t, b, all, all)
		must(0, errors.Join(a.Unban(t.Context(), subject("10.0.0.2")), b.Unban(t.Context(), subject("10.0.0.3"))))
		awaitBanned(t, a, all, "10.0.0.1 10.0.0.4")
		awaitBanned(t, b, all, "10.0.0.1 10.0.0.4")
	})
}

func TestLargeListIsSharedAndCheckedWithoutAllocation(t *testing.T) {
	rdb := testutil.Client(t, testutil.AnyRedis(t))
	var list strings.Builder
	for i := range 50_000 {
		fmt.Fprintf(&list, "10.%d.%d.1/%d\n", i>>8, i&255, 31+i%2)
	}
	var hooks atomic.Int64
	a := open(t, rdb, Options{OnBan: func(Ban) { hooks.Add(1) }})
	must(a.Import(t.Context(), "large", strings.NewReader(list.String()+"172.16.0.0/12")))
	b := open(t, rdb, Options{})
	wantBanned(t, b, "10.195.79.1 10.195.79.2 10.195.80.1 172.31.255.255 172.32.0.0", "10.195.79.1 172.31.255.255")
	a.Close()
	b.Close() // the count below is of the whole process
	for _, addr := range []netip.Addr{netip.MustParseAddr("10.1.1.1"), netip.MustParseAddr("11.1.1.1")} {
		if n := testing.AllocsPerRun(100, func() { b.Check(IP(addr)) }); n != 0 || hooks.Load() != 0 {
			t.Errorf("%v allocations, %d hook calls", n, hooks.Load())
		}
	}
}

// The stored form is a promise to later releases.
func TestStoredFormatOneOpens(t *testing.T) {
	t.Parallel()
	rdb := testutil.Client(t, testutil.AnyRedis(t))
	must(rdb.HSet(t.Context(), "ginshield:{bans}:records",
		"user:7", "1 1798000000000 manual 0 card fraud",
		"10.0.0.0/8", "1 1 auto 99999999999999 abuse",
		"user:8", "1 1798000000000 lifted 99999999999999 ",
		"list:drop", "1 1798000000000 list 0 ID 1",
		"user:9", "2 from a later release",
		"user:8 ", "1 1798000000000 manual 0 ",
	).Result())
	must(rdb.HSet(t.Context(), "ginshield:bans:list:ID", "0", "\x04\xc6\x33\x64\x00\x18").Result())
	b := open(t, rdb, Options{})
	wantBanned(t, b, "user:7 user:8 user:9 10.1.1.1 198.51.100.9", "user:7 10.1.1.1 198.51.100.9")
	if _, banned := b.Check(User("8 ")); !banned {
		t.Error("the id with a space has lost its ban")
	}
	must(0, b.Unban(t.Context(), User("8 ")))
	if !strings.Contains(rdb.HGet(t.Context(), "ginshield:{bans}:records", "user:8 ").Val(), "lifted") {
		t.Error("its tombstone is under another field")
	}
}
