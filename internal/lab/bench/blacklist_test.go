package bench

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/testutil"
)

func randomAddress(r *rand.Rand) netip.Addr {
	n := r.Uint32()
	return netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)})
}

func BenchmarkBlocklist(b *testing.B) {
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	var checks [2]worker
	var hits [2]worker
	for i, entries := range []int{1_000_000, 100} {
		random, listed := rand.New(rand.NewPCG(1, 1)), make([]netip.Addr, entries)
		var text strings.Builder
		for i := range listed {
			listed[i] = randomAddress(random)
			text.WriteString(listed[i].String() + "\n")
		}
		bans := must(blacklist.New(rdb, blacklist.Options{Prefix: fmt.Sprint(entries), Logger: testutil.Quiet}))
		defer bans.Close()
		before, began := heapMiB(), time.Now()
		importList := func() { must(bans.Import(b.Context(), "list", strings.NewReader(text.String()))) }
		worst := worstWhile(importList, func() {
			bans.Check(blacklist.IP(listed[0]))
			must(rdb.Ping(b.Context()).Result())
		})
		fmt.Printf("import of %d: %v, %.0f MiB; longest check and Redis ping meanwhile %v\n",
			entries, time.Since(began).Round(time.Millisecond), heapMiB()-before, worst)
		if text.Len() == 0 { // keeps the text alive, so that freeing it does not lower the heap's growth above
			b.Fatal("no list")
		}
		checks[i] = func(r *rand.Rand) func() { return func() { bans.Check(blacklist.IP(randomAddress(r))) } }
		hits[i] = func(*rand.Rand) func() {
			n := 0
			return func() { bans.Check(blacklist.IP(listed[n%entries])); n++ }
		}
	}
	compare("1,000,000, random addresses", "100 entries", rdb, 1, checks[0], checks[1])
	compare("1,000,000, each listed one", "100 entries", rdb, 1, hits[0], hits[1])
}

// BenchmarkBanSearch times what an operator's page asks for, with the most automatic bans and a large list from CSV.
func BenchmarkBanSearch(b *testing.B) {
	bans := must(blacklist.New(nil, blacklist.Options{AutoBan: blacklist.AutoBan{Strikes: 1}, Logger: testutil.Quiet}))
	defer bans.Close()
	random := rand.New(rand.NewPCG(1, 1))
	for range 100_000 {
		bans.Strike(blacklist.IP(randomAddress(random)), "flood")
	}
	var csv strings.Builder
	for range 1_000_000 {
		fmt.Fprintf(&csv, "2026-11-02,%v,\"guessing, 40 tries\"\n", randomAddress(random))
	}
	timed := func(what string, work func()) {
		began := time.Now()
		work()
		fmt.Printf("%s: %v\n", what, time.Since(began))
	}
	timed("import of CSV", func() { must(bans.Import(b.Context(), "list", strings.NewReader(csv.String()))) })
	timed("a page of all", func() { must(bans.Search(blacklist.Query{})) })
	timed("a search by address", func() {
		must(bans.Search(blacklist.Query{Subject: blacklist.IP(randomAddress(random))}))
	})
	timed("Stats", func() { bans.Stats() })
}
