package blacklist

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/testutil"
)

// The mirror decides in Go and Redis in Lua. If they disagree, instances diverge.
func TestWhichRecordWinsInGoAndInLua(t *testing.T) {
	t.Parallel()
	now := time.Now()
	past := now.Add(-time.Second).UnixMilli()
	soon := now.Add(time.Hour).UnixMilli()
	later := now.Add(2 * time.Hour).UnixMilli()
	const never = 0
	rec := func(version int64, k kind, until int64) record {
		return record{version: version, kind: k, until: until}
	}
	cases := map[string]struct {
		current, incoming record
		replaces          bool
	}{
		"a newer ban":                             {rec(1, manual, never), rec(2, manual, soon), true},
		"an older ban":                            {rec(2, manual, soon), rec(1, manual, never), false},
		"a newer tombstone":                       {rec(1, automatic, soon), rec(2, tombstone, later), true},
		"a ban from before the tombstone":         {rec(2, tombstone, later), rec(1, manual, never), false},
		"an automatic ban against an operator's":  {rec(9, manual, never), rec(1, automatic, soon), false},
		"a new ban against an expired one":        {rec(5, automatic, past), rec(1, automatic, soon), true},
		"an expired ban against a new one":        {rec(1, automatic, soon), rec(5, automatic, past), false},
		"an expired manual ban against a new one": {rec(1, automatic, soon), rec(5, manual, past), false},
		"an expired tombstone against a new ban":  {rec(1, automatic, soon), rec(5, tombstone, past), false},
		"an expired ban of the same version":      {rec(1, automatic, soon), rec(1, automatic, past), false},
		"a ban that was shortened and has ended":  {rec(1, manual, never), rec(2, manual, past), true},
		"one version, and longer":                 {rec(1, automatic, soon), rec(1, automatic, later), true},
		"one version, and shorter":                {rec(1, automatic, later), rec(1, automatic, soon), false},
		"one version, and permanent":              {rec(1, manual, soon), rec(1, manual, never), true},
		"one version, against a permanent one":    {rec(1, manual, never), rec(1, manual, soon), false},
		"one version: a ban against a tombstone":  {rec(1, tombstone, never), rec(1, manual, never), true},
		"one version: a tombstone against a ban":  {rec(1, manual, never), rec(1, tombstone, never), false},
	}
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	sy := open(t, rdb, Options{}).syncer
	for name, c := range cases {
		if got := c.incoming.replaces(c.current); got != c.replaces {
			t.Errorf("Go: %s: got %v", name, got)
		}
		must(rdb.HSet(t.Context(), sy.recordsKey(), name, c.current.String()).Result())
		must(0, sy.runAll([]*redis.Cmd{saveScript.Cmd(sy.keys(name), name, c.incoming.String())}))
		if got := rdb.HGet(t.Context(), sy.recordsKey(), name).Val() == c.incoming.String(); got != c.replaces {
			t.Errorf("Lua: %s: got %v", name, got)
		}
	}
}

func TestBanEarnedDuringAnOutageOutlivesAnExpiredOne(t *testing.T) {
	t.Parallel()
	server := testutil.Redis(t)
	rdb := testutil.Client(t, server.Addr)
	a := open(t, rdb, Options{Budget: 300 * time.Millisecond, AutoBan: AutoBan{Strikes: 1}})
	// Redis keeps a record for a minute after the mirror has dropped it.
	expired := record{version: 5, kind: automatic, until: time.Now().Add(-20 * time.Second).UnixMilli()}
	must(rdb.HSet(t.Context(), a.syncer.recordsKey(), "user:1", expired.String()).Result())
	server.Freeze()
	testutil.Eventually(t, "the outage is noticed", func() bool { return a.status().Degraded })
	strike(a, "user:1", 1)
	server.Thaw()
	awaitBanned(t, open(t, rdb, Options{}), "user:1", "user:1")
	wantBanned(t, a, "user:1", "user:1")
}

func TestUnbannedEntryIsFreeAgainAfterALaterBan(t *testing.T) {
	t.Parallel()
	const address = "10.0.0.1"
	for name, ban := range map[string]func(*testing.T, *Blacklist){
		"manual": func(t *testing.T, b *Blacklist) {
			must(b.Ban(t.Context(), subject(address), 10*time.Minute, ""))
		},
		"automatic": func(_ *testing.T, b *Blacklist) { strike(b, address, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := open(t, nil, Options{AutoBan: AutoBan{Strikes: 1}})
				must(b.Import(t.Context(), "list", strings.NewReader(address)))
				must(0, b.Unban(t.Context(), subject(address)))
				ban(t, b)
				if got, _ := b.Check(subject(address)); time.Until(got.Until) != 10*time.Minute {
					t.Errorf("during the ban: %+v", got)
				}
				time.Sleep(11 * time.Minute)
				wantBanned(t, b, address, "")
				if listed := slices.Collect(b.All()); len(listed) > 0 {
					t.Errorf("still listed: %+v", listed)
				}
				must(b.Import(t.Context(), "list", strings.NewReader(address)))
				wantBanned(t, b, address, address)
			})
		})
	}
}

func TestExemptionReachesInstancesThatStartLater(t *testing.T) {
	t.Parallel()
	const all = "10.0.0.1 10.0.0.2"
	for name, lose := range map[string]func(*Blacklist, *redis.Client){
		"stored":        func(*Blacklist, *redis.Client) {},
		"Redis flushed": func(_ *Blacklist, rdb *redis.Client) { rdb.FlushAll(t.Context()) },
	} {
		t.Run(name, func(t *testing.T) {
			rdb := testutil.Client(t, testutil.Redis(t).Addr)
			a := open(t, rdb, Options{})
			must(a.Import(t.Context(), "list", strings.NewReader("10.0.0.1\n10.0.0.2")))
			must(0, a.Unban(t.Context(), subject("10.0.0.1")))
			must(a.Ban(t.Context(), subject("10.0.0.1"), time.Millisecond, ""))
			lose(a, rdb)
			awaitBanned(t, open(t, rdb, Options{}), all, "10.0.0.2")
		})
	}
}

func TestTombstoneOfAnOlderVersionBecomesAnExemption(t *testing.T) {
	t.Parallel()
	rdb := testutil.Client(t, testutil.Redis(t).Addr)
	must(rdb.HSet(t.Context(), "ginshield:{bans}:records",
		"list:drop", "1 1000 list 0 ID 1",
		"198.51.100.0/24", "1 2000 lifted 0 ",
	).Result())
	const chunk = "\x04\xc6\x33\x64\x00\x18\x04\xc6\x33\x65\x00\x18" // 198.51.100.0/24 and 198.51.101.0/24
	must(rdb.HSet(t.Context(), "ginshield:bans:list:ID", "0", chunk).Result())
	must(open(t, rdb, Options{}).Ban(t.Context(), subject("198.51.100.0/24"), time.Millisecond, ""))
	awaitBanned(t, open(t, rdb, Options{}), "198.51.100.1 198.51.101.1", "198.51.101.1")
}
