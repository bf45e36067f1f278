package metrics

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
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
			case metricdata.Sum[float64]:
				lines = append(lines, fmt.Sprint(m.Name, " ", values.DataPoints[0].Value, " ", m.Unit))
			case metricdata.Gauge[int64]:
				add("gauge", m.Name, values.DataPoints)
			}
		}
	}
	return lines
}

func TestValuesAreReadAtEachCollectionUntilStop(t *testing.T) {
	reader, hits := metric.NewManualReader(), int64(0)
	stop, err := Register(metric.NewMeterProvider(metric.WithReader(reader)), Owner{"cache", "app"},
		Metric{Name: "reads", Read: func(report Report) { report(hits, "result", "hit") }},
		Health("cache", func() breaker.Status { return breaker.Status{Degraded: true} }))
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

func TestTwoOwnersNeverShareASeries(t *testing.T) {
	reader := metric.NewManualReader()
	provider := metric.NewMeterProvider(metric.WithReader(reader))
	register := func(value int64) func() error {
		stop, err := Register(provider, Owner{"cache", "app"}, Metric{Name: "reads", Read: func(report Report) { report(value) }})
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
	if got := fmt.Sprint(slices.Sorted(slices.Values(collect(t, reader)))); got != "[counter ginshield.reads  3 counter ginshield.reads prefix=app 2 counter ginshield.reads prefix=app#2 4]" {
		t.Error(got)
	}
}

func TestTimeIsPublishedInSeconds(t *testing.T) {
	reader := metric.NewManualReader()
	stop, _ := Register(metric.NewMeterProvider(metric.WithReader(reader)), Owner{},
		Metric{Name: "time", Unit: Seconds, Read: func(report Report) { report(int64(1500 * time.Millisecond)) }})
	if got := fmt.Sprint(collect(t, reader), stop()); got != "[ginshield.time 1.5 s] <nil>" {
		t.Error(got)
	}
}

func TestTallyKeepsABoundedNumberOfNames(t *testing.T) {
	var tally Tally
	for n := range 2 * maxNames {
		tally.Add(fmt.Sprint(n))
		tally.Add("0")
	}
	if counts := tally.Counts(); len(counts) != maxNames+1 || counts["0"] != 2*maxNames+1 || counts[Others] != maxNames {
		t.Error(counts)
	}
}
