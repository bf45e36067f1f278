package promtext

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/ginshield/ginshield/internal/metrics"
)

func TestPageHasEachFamilyOnceAndEscapesLabels(t *testing.T) {
	var provider Provider
	for range 2 {
		stop, err := metrics.Register(&provider, metrics.Owner{Prefix: "app"}, metrics.Metric{
			Name: "cache.reads", Help: "Reads.", Read: func(report metrics.Report) { report(3, "lookup", "a\"b\\c\n") },
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = stop() })
	}
	response := httptest.NewRecorder()
	provider.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil))
	const want = `# HELP ginshield_cache_reads_total Reads.
# TYPE ginshield_cache_reads_total counter
ginshield_cache_reads_total{lookup="a\"b\\c\n",prefix="app"} 3
ginshield_cache_reads_total{lookup="a\"b\\c\n"} 3
`
	if got := response.Body.String(); got != want {
		t.Error(got)
	}
}
