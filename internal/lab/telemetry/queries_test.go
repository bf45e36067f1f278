package telemetry

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// dashboard is the part of Grafana's format that holds queries.
type dashboard struct {
	Templating struct{ List []variable }
	Panels     []struct {
		Title   string
		Targets []target
	}
}

type variable struct{ Name, Type, Query, AllValue string }

type target struct{ Expr, LegendFormat string }

var (
	grouping = regexp.MustCompile(`\bby \(([^)]*)\)`)
	// notSelector matches the other words of a query without its groupings: functions and ranges.
	notSelector     = regexp.MustCompile(`\w+ *\(|\[\w+\]`)
	selector        = regexp.MustCompile(`[a-zA-Z_]\w*(\{[^}]*\})?`)
	legendLabel     = regexp.MustCompile(`\{\{(\w+)\}\}`)
	labelValuesCall = regexp.MustCompile(`^label_values\((.*), (\w+)\)$`)
)

func TestQueriesFindTheMetricsOfARealApp(t *testing.T) {
	addr := "127.0.0.1:" + testutil.FreePort(t)
	app := startApp(t, addr)
	p := startPrometheus(t, addr)
	for range 2 { // a rate needs two samples, with traffic between them
		get(app)
		p.awaitScrape(t)
	}

	var board dashboard
	cachetest.Check(t, json.Unmarshal([]byte(read(t, docs, "monitoring", "dashboard.json")), &board))
	rules := p.rules(t)
	if len(board.Panels) == 0 || len(rules) == 0 {
		t.Fatalf("there are %d panels and %d alerts", len(board.Panels), len(rules))
	}
	for _, r := range rules {
		t.Run(r.Name, func(t *testing.T) { checkSelectors(t, p, r.Query) })
	}
	variables := resolve(t, p, board.Templating.List)
	for _, panel := range board.Panels {
		t.Run(panel.Title, func(t *testing.T) {
			if len(panel.Targets) == 0 {
				t.Error("it has no query")
			}
			for _, q := range panel.Targets {
				q.Expr = variables.Replace(q.Expr)
				checkSelectors(t, p, q.Expr)
				checkGraph(t, p, q)
			}
		})
	}
}

// resolve runs the variables' queries, and chooses as Grafana does at first: all values, or else the first.
func resolve(t *testing.T, p promServer, variables []variable) *strings.Replacer {
	pairs := []string{"$__rate_interval", "1m"}
	for _, v := range variables {
		if v.Type == "datasource" {
			continue
		}
		args := labelValuesCall.FindStringSubmatch(strings.NewReplacer(pairs...).Replace(v.Query))
		if args == nil {
			t.Fatalf("$%s: %s is not a call of label_values", v.Name, v.Query)
		}
		values := p.labelValues(t, args[1], args[2])
		if len(values) == 0 {
			t.Fatalf("$%s: %s finds nothing", v.Name, v.Query)
		}
		chosen := values[0]
		if v.AllValue != "" {
			chosen = v.AllValue
		}
		pairs = append(pairs, "$"+v.Name, chosen)
	}
	return strings.NewReplacer(pairs...)
}

// checkSelectors wants each selector in a query to find series, with every label that the query groups by.
func checkSelectors(t *testing.T, p promServer, query string) {
	var labels []string
	for _, match := range grouping.FindAllStringSubmatch(query, -1) {
		labels = append(labels, strings.Split(match[1], ", ")...)
	}
	ungrouped := grouping.ReplaceAllString(query, "")
	selectors := selector.FindAllString(notSelector.ReplaceAllString(ungrouped, " "), -1)
	if len(selectors) == 0 {
		t.Errorf("%s has no selector", query)
	}
	for _, s := range selectors {
		checkLabels(t, s, p.graph(t, s), labels)
	}
}

// checkGraph wants a panel's query to draw something, with every label that its legend shows.
func checkGraph(t *testing.T, p promServer, q target) {
	var labels []string
	for _, match := range legendLabel.FindAllStringSubmatch(q.LegendFormat, -1) {
		labels = append(labels, match[1])
	}
	found := p.graph(t, q.Expr)
	checkLabels(t, q.Expr, found, labels)
	if !slices.ContainsFunc(found, series.hasNumber) {
		t.Errorf("%s draws nothing", q.Expr)
	}
}

func (s series) hasNumber() bool {
	return slices.ContainsFunc(s.Points, func(point [2]json.RawMessage) bool { return string(point[1]) != `"NaN"` })
}

func checkLabels(t *testing.T, query string, found []series, labels []string) {
	if len(found) == 0 {
		t.Errorf("%s finds no series", query)
		return
	}
	for _, label := range labels {
		if found[0].Labels[label] == "" {
			t.Errorf("%s has no label %q", query, label)
		}
	}
}
