// Package metrics publishes counters that already exist as OpenTelemetry
// metrics. They are read at collection, so requests pay nothing for them.
package metrics

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// Report records one value. Labels are pairs of name and value.
type Report func(value int64, labels ...string)

// Metric is one instrument and the function that reads it.
type Metric struct {
	Name, Help string
	Gauge      bool // false: a counter
	Read       func(Report)
}

// Register publishes metrics until the returned function is called. A nil
// provider publishes nothing.
func Register(provider metric.MeterProvider, metrics ...Metric) (stop func() error, err error) {
	var registered []metric.Registration
	stop = func() (err error) {
		for _, r := range registered {
			err = errors.Join(err, r.Unregister())
		}
		return err
	}
	if provider == nil {
		return stop, nil
	}
	for _, m := range metrics {
		r, err := m.register(provider.Meter("github.com/ginshield/ginshield"))
		if err != nil {
			return nil, errors.Join(err, stop())
		}
		registered = append(registered, r)
	}
	return stop, nil
}

func (m Metric) register(meter metric.Meter) (r metric.Registration, err error) {
	var instrument metric.Int64Observable
	if m.Gauge {
		instrument, err = meter.Int64ObservableGauge("ginshield."+m.Name, metric.WithDescription(m.Help))
	} else {
		instrument, err = meter.Int64ObservableCounter("ginshield."+m.Name, metric.WithDescription(m.Help))
	}
	if err != nil {
		return nil, err
	}
	return meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		m.Read(func(value int64, labels ...string) {
			var attrs []attribute.KeyValue
			for i := 0; i+1 < len(labels); i += 2 {
				attrs = append(attrs, attribute.String(labels[i], labels[i+1]))
			}
			o.ObserveInt64(instrument, value, metric.WithAttributes(attrs...))
		})
		return nil
	}, instrument)
}

// Health is the gauge that says whether a component is working without its server.
func Health(component string, degraded func() bool) Metric {
	return Metric{Name: "degraded", Help: "1 while the component works without Redis or memcached.", Gauge: true, Read: func(report Report) {
		var value int64
		if degraded() {
			value = 1
		}
		report(value, "component", component)
	}}
}
