package telemetry

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// promServer is a real Prometheus, with the part of its HTTP API that the tests use.
type promServer struct{ *testutil.Server }

// series is one line of a graph. A point is its time, as a number, and its value, as a string.
type series struct {
	Labels map[string]string    `json:"metric"`
	Points [][2]json.RawMessage `json:"values"`
}

// startPrometheus runs the page's configuration and the alerts, with another target and a short interval.
func startPrometheus(t *testing.T, target string) promServer {
	program := testutil.Need(t, "prometheus", "prometheus")
	config := codeOnPage(t, "yaml")
	for onPage, here := range map[string]string{"10.0.0.11:9464": target, "15s": "250ms"} {
		if !strings.Contains(config, onPage) { // it would scrape an address that is not the test's
			t.Fatalf("the page's configuration no longer has %s", onPage)
		}
		config = strings.ReplaceAll(config, onPage, here)
	}
	dir := t.TempDir()
	configFile := filepath.Join(dir, "prometheus.yml")
	cachetest.Check(t, os.WriteFile(configFile, []byte(config), 0o600))
	cachetest.Check(t, os.WriteFile(filepath.Join(dir, "alerts.yml"), []byte(read(t, alertsFile)), 0o600))

	promtool(t, "check", "config", configFile)

	port := testutil.FreePort(t)
	p := promServer{testutil.Start(t, port, program,
		"--config.file="+configFile,
		"--storage.tsdb.path="+filepath.Join(dir, "data"),
		"--web.listen-address=127.0.0.1:"+port,
	)}
	testutil.Eventually(t, "Prometheus is ready", func() bool {
		status, _ := p.get(t, "/-/ready")
		return status == http.StatusOK
	})
	return p
}

func (p promServer) get(t *testing.T, path string) (status int, body []byte) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+p.Addr+path, nil)
	cachetest.Check(t, err)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatalf("%v\n%s", err, p.Output())
	}
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	cachetest.Check(t, err)
	return response.StatusCode, body
}

// call returns the data in an answer of the API, and stops the test if the answer is an error.
func call[Data any](t *testing.T, p promServer, endpoint string, params url.Values) Data {
	t.Helper()
	status, body := p.get(t, "/api/v1/"+endpoint+"?"+params.Encode())
	if status != http.StatusOK {
		t.Fatalf("%s %v: %s", endpoint, params, body)
	}
	var answer struct{ Data Data }
	cachetest.Check(t, json.Unmarshal(body, &answer))
	return answer.Data
}

// graph runs a query over the last minute, as a panel does. So one late scrape does not leave it empty.
func (p promServer) graph(t *testing.T, query string) []series {
	t.Helper()
	now := time.Now()
	return call[struct{ Result []series }](t, p, "query_range", url.Values{
		"query": {query},
		"start": {now.Add(-time.Minute).Format(time.RFC3339Nano)},
		"end":   {now.Format(time.RFC3339Nano)},
		"step":  {"100ms"},
	}).Result
}

// awaitScrape returns once a scrape that began after the call has been stored.
func (p promServer) awaitScrape(t *testing.T) {
	t.Helper()
	query := fmt.Sprintf("timestamp(up) > %d / 1000 and up == 1", time.Now().UnixMilli())
	testutil.Eventually(t, "Prometheus has scraped the app", func() bool {
		return len(call[struct{ Result []series }](t, p, "query", url.Values{"query": {query}}).Result) > 0
	})
}

func (p promServer) labelValues(t *testing.T, selector, label string) []string {
	t.Helper()
	return call[[]string](t, p, "label/"+label+"/values", url.Values{"match[]": {selector}})
}

// rule is an alert as Prometheus has loaded it.
type rule struct{ Name, Query string }

func (p promServer) rules(t *testing.T) (all []rule) {
	t.Helper()
	type group struct{ Rules []rule }
	for _, g := range call[struct{ Groups []group }](t, p, "rules", nil).Groups {
		all = append(all, g.Rules...)
	}
	return all
}
