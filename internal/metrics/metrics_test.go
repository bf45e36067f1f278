package metrics

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/example/promtext"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// samples returns the provider's text without its comment lines.
func samples(provider *promtext.Provider) string {
	lines := slices.Collect(strings.Lines(provider.String()))
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return line[0] == '#' }), "")
}

func TestValuesAreReadAtEachCollectionUntilStop(t *testing.T) {
	provider, hits := &promtext.Provider{}, int64(0)
	stop, err := Register(provider, Owner{"cache", "app"},
		Metric{Name: "reads", Read: func(report Report) { report(hits, "result", "hit") }},
		Health("cache", func() breaker.Status { return breaker.Status{Degraded: true} }))
	if err != nil {
		t.Fatal(err)
	}
	hits = 7
	const want = "ginshield_degraded{component=\"cache\"} 1\nginshield_reads_total{result=\"hit\"} 7\n"
	if got := samples(provider); got != want {
		t.Error(got)
	}
	if err := stop(); err != nil || samples(provider) != "" {
		t.Errorf("after stop: %v, %v", samples(provider), err)
	}
}

func TestTwoOwnersNeverShareASeries(t *testing.T) {
	provider := &promtext.Provider{}
	register := func(value int64) func() error {
		reads := Metric{Name: "reads", Read: func(report Report) { report(value) }}
		stop, err := Register(provider, Owner{"cache", "app"}, reads)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = stop() })
		return stop
	}
	stopFirst := register(1)
	register(2)
	register(4)
	_ = stopFirst() // which frees its name
	register(3)
	const want = `ginshield_reads_total 3
ginshield_reads_total{prefix="app"} 2
ginshield_reads_total{prefix="app#2"} 4
`
	if got := samples(provider); got != want {
		t.Error(got)
	}
}

func TestTimeIsPublishedInSeconds(t *testing.T) {
	provider := &promtext.Provider{}
	read := func(report Report) { report(int64(1500 * time.Millisecond)) }
	stop, _ := Register(provider, Owner{}, Metric{Name: "time", Unit: Seconds, Read: read})
	got := samples(provider)
	err := stop()
	if got != "ginshield_time_seconds_total 1.5\n" || err != nil {
		t.Error(got, err)
	}
}

func TestTallyKeepsABoundedNumberOfNames(t *testing.T) {
	var tally Tally
	for n := range 2 * maxNames {
		tally.Add(fmt.Sprint(n))
		tally.Add("0")
	}
	counts := tally.Counts()
	if len(counts) != maxNames+1 || counts["0"] != 2*maxNames+1 || counts[Others] != maxNames {
		t.Error(counts)
	}
}
