// Package telemetry checks the metrics with the OpenTelemetry SDK, which the main module does not import,
// and the recipe, the alerts and the dashboard of docs/monitoring.md with a real Prometheus.
package telemetry

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/promtext"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

func get(handler http.Handler) string {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	return response.Body.String()
}

// use has every component publish its metrics.
func use(t *testing.T, provider metric.MeterProvider) {
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	cachetest.Seed(t, db, 8)
	in := cachetest.NewInstance(t, db, nil, cacheaside.Options{MeterProvider: provider})
	cachetest.Must(in.ByID.Get(t.Context(), 1))
	guard, router := cachetest.Must(middleware.New(nil, middleware.Options{MeterProvider: provider})), gin.New()
	t.Cleanup(func() { guard.Close() })
	router.GET("/", guard.PerIP("site", ratelimit.PerSecond(1)))
	get(router)
}

func TestEveryMetricHasAUnit(t *testing.T) {
	reader := sdk.NewManualReader()
	use(t, sdk.NewMeterProvider(sdk.WithReader(reader)))
	var data metricdata.ResourceMetrics
	cachetest.Check(t, reader.Collect(t.Context(), &data))
	for _, m := range data.ScopeMetrics[0].Metrics {
		if m.Unit == "" {
			t.Error(m.Name, "has none")
		}
	}
}

func TestExampleServesTheSeriesOfThePrometheusExporter(t *testing.T) {
	registry, own := prometheus.NewRegistry(), &promtext.Provider{}
	reader := cachetest.Must(exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo()))
	use(t, sdk.NewMeterProvider(sdk.WithReader(reader)))
	use(t, own)
	withoutValues := regexp.MustCompile(`(?m)^# \w+ ginshield_.*|^ginshield_.* `)
	lines := func(handler http.Handler) []string {
		return slices.Sorted(slices.Values(withoutValues.FindAllString(get(handler), -1)))
	}
	got, want := lines(own), lines(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	if len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("got\n%q\nwant\n%q", got, want)
	}
}
