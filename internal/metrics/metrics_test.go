package metrics

import (
	"fmt"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
)

func collect(t *testing.T, reader metric.Reader) (lines []string) {
	var data metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &data); err != nil {
		t.Fatal(err)
	}
	add := func(kind, name string, points []metricdata.DataPoint[int64]) {
		for _, p := range points {
			lines = append(lines, fmt.Sprint(kind, " ", name, " ", p.Attributes.Encoded(attribute.DefaultEncoder()), " ", p.Value))
		}
	}
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch values := m.Data.(type) {
			case metricdata.Sum[int64]:
				add("counter", m.Name, values.DataPoints)
			case metricdata.Gauge[int64]:
				add("gauge", m.Name, values.DataPoints)
			}
		}
	}
	return lines
}

func TestValuesAreReadAtEachCollectionUntilStop(t *testing.T) {
	reader, hits := metric.NewManualReader(), int64(0)
	stop, err := Register(metric.NewMeterProvider(metric.WithReader(reader)),
		Metric{Name: "reads", Read: func(report Report) { report(hits, "result", "hit") }},
		Health("cache", func() bool { return true }))
	if err != nil {
		t.Fatal(err)
	}
	hits = 7
	if got := fmt.Sprint(collect(t, reader)); got != "[counter ginshield.reads result=hit 7 gauge ginshield.degraded component=cache 1]" {
		t.Error(got)
	}
	if err := stop(); err != nil || len(collect(t, reader)) > 0 {
		t.Errorf("after stop: %v, %v", collect(t, reader), err)
	}
}
