package blacklist

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func names(bans []Ban) string {
	var all []string
	for _, ban := range bans {
		all = append(all, strings.TrimPrefix(ban.Source+":"+ban.Subject.String(), ":"))
	}
	return strings.Join(all, " ")
}

func TestSearch(t *testing.T) {
	t.Parallel()
	b := open(t, nil, Options{AutoBan: AutoBan{Strikes: 1}, Allowlist: []string{"10.9.9.9"}})
	strike(b, "10.1.1.1", 1)
	must(b.Ban(t.Context(), subject("10.0.0.0/8"), Permanent, "Scraping"))
	must(b.Ban(t.Context(), subject("user:7"), Permanent, "card fraud"))
	const drop = "10.1.0.0/16\n10.1.1.0/24\n10.1.1.1\n10.1.1.2\n11.0.0.1\n2001:db8::/32"
	must(b.Import(t.Context(), "drop", strings.NewReader(drop)))
	must(b.Import(t.Context(), "scrapers", strings.NewReader("10.1.1.1")))
	must(0, b.Unban(t.Context(), subject("10.1.1.0/24")))

	for q, want := range map[Query]string{
		{Subject: subject("10.1.1.1")}: "10.0.0.0/8 10.1.1.1 " +
			"drop:10.1.0.0/16 drop:10.1.1.1 scrapers:10.1.1.1",
		{Subject: subject("10.1.1.0/24"), Reason: "drop"}: "drop:10.1.0.0/16 drop:10.1.1.1 drop:10.1.1.2",
		{Subject: subject("2001:db8::1")}:                 "drop:2001:db8::/32",
		{Subject: subject("user:7")}:                      "user:7",
		{Subject: subject("user:70")}:                     "",
		{Reason: " SCRAP"}:                                "10.0.0.0/8 scrapers:10.1.1.1",
		{Kind: Manual}:                                    "10.0.0.0/8 user:7",
		{Kind: "Automatic"}:                               "10.1.1.1",
		{Kind: Imported}: "drop:10.1.0.0/16 drop:10.1.1.1 drop:10.1.1.2 " +
			"drop:11.0.0.1 drop:2001:db8::/32 scrapers:10.1.1.1",
	} {
		var all []Ban
		for q.Limit = 2; ; {
			page := must(b.Search(q))
			all = append(all, page.Bans...)
			if page.Total != len(strings.Fields(want)) || page.Allowlisted {
				t.Errorf("%+v: %+v", q, page)
			}
			q.Cursor = page.Next
			if q.Cursor == "" {
				break
			}
		}
		if names(all) != want {
			t.Errorf("%+v: got %s, want %s", q, names(all), want)
		}
	}
	if page := must(b.Search(Query{Subject: subject("10.9.9.9")})); !page.Allowlisted || page.Total != 1 {
		t.Errorf("%+v", page)
	}
	for cause, q := range map[string]Query{
		`"forever"`:  {Kind: "forever"},
		`"nonsense"`: {Cursor: "nonsense"},
		`"3"`:        {Cursor: "3"},
		"limit -1":   {Limit: -1},
	} {
		if _, err := b.Search(q); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%+v: %v", q, err)
		}
	}
}

func TestCursorNeitherSkipsNorRepeatsWhileBansChange(t *testing.T) {
	t.Parallel()
	b, random := open(t, nil, Options{}), rand.New(rand.NewPCG(1, 1))
	// Even addresses stay throughout, and odd ones come and go.
	address := func(n int) Subject { return IP(netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)})) }
	const singles, listed = 2000, 40_000 // the list has several chunks
	reimport := func() {
		var list strings.Builder
		for n := range listed {
			if n%2 == 0 || random.IntN(2) == 0 {
				fmt.Fprintln(&list, address(n))
			}
		}
		must(b.Import(t.Context(), "list", strings.NewReader(list.String())))
	}
	for n := range singles {
		must(b.Ban(t.Context(), address(n), Permanent, ""))
	}
	reimport()

	var seen []Ban
	for q, pages := (Query{Limit: 301}), 0; pages == 0 || q.Cursor != ""; pages++ {
		page := must(b.Search(q))
		seen = append(seen, page.Bans...)
		q.Cursor = page.Next
		for range 20 {
			must(0, b.Unban(t.Context(), address(2*random.IntN(singles/2)+1)))
			must(b.Ban(t.Context(), address(2*random.IntN(singles/2)+1), Permanent, ""))
		}
		if pages%40 == 20 {
			reimport()
		}
	}
	want := slices.Collect(b.All())
	isOdd := func(ban Ban) bool { return ban.Subject.network.Addr().As4()[3]%2 == 1 }
	seen, want = slices.DeleteFunc(seen, isOdd), slices.DeleteFunc(want, isOdd)
	if !slices.Equal(seen, want) || len(seen) != (singles+listed)/2 {
		t.Errorf("saw %d of the %d lasting bans", len(seen), len(want))
	}
}
