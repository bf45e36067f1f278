package blacklist_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"strings"

	"github.com/ginshield/ginshield/blacklist"
)

func Example() {
	bans, err := blacklist.New(nil, blacklist.Options{Allowlist: []string{"198.51.100.1"}})
	if err != nil {
		log.Fatal(err)
	}
	defer bans.Close()

	fmt.Println(bans.Import(context.Background(), "drop", strings.NewReader("198.51.100.0/24 ; scrapers\n")))
	for _, addr := range []string{"198.51.100.7", "198.51.100.1"} {
		ban, banned := bans.Check(blacklist.IP(netip.MustParseAddr(addr)))
		fmt.Printf("%v %q\n", banned, ban.Subject)
	}
	// Output:
	// 1 <nil>
	// true "198.51.100.0/24"
	// false ""
}
