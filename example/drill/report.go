package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/ginshield/ginshield/example/burst"
)

// comparison is one burst against both shops.
type comparison struct{ plain, shielded row }

func printIntroduction(out io.Writer) {
	fmt.Fprintf(out, `This drill sends five kinds of harmful traffic to a small shop: first to plain Gin and GORM,
and then to the same shop with ginshield. Each burst is %d requests in %v, and each database
query is slowed to %v. With ginshield, an address may make %d requests a second and is banned
after %d refusals, and a cache entry lives for %v.

`, burst.Requests, burst.Length, queryTime, ipLimit.Rate, banAfter, ttl)
}

const (
	reportLine = "   %-18s %10v %10v %10v %10v %10v %12v\n"
	legend     = `
served    got their answer, which may be a 404
refused   got 429, 403 or 503, which cost the database nothing
failed    got an error, or no answer before the client gave up
queries   reached the database; fewer is better
at once   is the most queries that were running or waiting for a connection at one moment
p99 wait  is the time within which 99 requests in 100 had ended
`
)

func printReport(out io.Writer, all []comparison) {
	fmt.Fprintf(out, "\n%21s %s %s\n", "", "----------- requests -----------", "----- database ------")
	fmt.Fprintf(out, reportLine, "", "served", "refused", "failed", "queries", "at once", "p99 wait")
	for i, c := range all {
		b := c.plain.burst
		fmt.Fprintf(out, "\n%d. %s%s. %s\n", i+1, strings.ToUpper(b.Title[:1]), b.Title[1:], b.Story)
		if b.Crowd {
			fmt.Fprintf(out, "   The database has %d connections, and a client gives up after %v.\n",
				crowdPool, burst.Deadline)
		}
		c.plain.print(out, "without ginshield")
		c.shielded.print(out, "with ginshield")
		fmt.Fprintf(out, "   Why: %s\n", b.Defence)
	}
	fmt.Fprint(out, legend)
}

func (r *row) print(out io.Writer, label string) {
	served := r.Requests - r.Refused - r.Failed
	p99 := fmt.Sprint(r.P99.Milliseconds(), " ms")
	fmt.Fprintf(out, reportLine, label, served, r.Refused, r.Failed, r.queries, r.peak, p99)
}
