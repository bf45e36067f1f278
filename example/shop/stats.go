package shop

import (
	"context"
	"net/http"

	"github.com/gin-gonic/gin"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/middleware"
)

// Stats is the body of GET /admin/stats.
type Stats struct {
	Requests  int64            `json:"requests"`
	DBQueries int64            `json:"db_queries"`
	DBPeak    int64            `json:"db_peak"` // the most product queries at once
	Guard     middleware.Stats `json:"guard"`
	Cache     cacheaside.Stats `json:"cache"`
}

func (s *Shop) stats(c *gin.Context) {
	stats := Stats{Requests: s.requests.Load(), Guard: s.Guard.Stats(), Cache: s.Cache.Stats()}
	stats.DBQueries, stats.DBPeak = s.DB.Queries()
	c.JSON(http.StatusOK, stats)
}

// metrics serves OpenTelemetry metrics as Prometheus text.
type metrics struct {
	provider *metric.MeterProvider
	handler  http.Handler
}

func newMetrics() (*metrics, error) {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	return &metrics{
		provider: metric.NewMeterProvider(metric.WithReader(reader)),
		handler:  promhttp.HandlerFor(registry, promhttp.HandlerOpts{}),
	}, nil
}

func (m *metrics) close() error { return m.provider.Shutdown(context.Background()) }
