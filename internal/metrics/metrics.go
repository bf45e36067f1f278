// Package metrics publishes a component's own counters as OpenTelemetry metrics. The component
// describes each as a Metric, with a function that reads it, and passes them to Register. Those
// functions run only when metrics are collected, so requests pay nothing for the publishing.
//
// Start at Register in metrics.go. Counter and Tally are counters for components to keep.
package metrics

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Seconds is the Unit of a counter of time. Its Read function reports nanoseconds, which are
// published as seconds.
const Seconds = "s"

// Report records one value. Labels are pairs of name and value.
type Report func(value int64, labels ...string)

// Metric is one instrument and the function that reads it.
type Metric struct {
	Name, Help string
	Unit       string // Seconds, or what is counted, in braces
	Gauge      bool   // false: a counter
	Read       func(Report)
}

// Owner is the limiter, blacklist, guard or cache that some metrics describe.
type Owner struct{ Component, Prefix string }

// series identifies the time series of one owner. label is the value of their "prefix" attribute,
// or empty if they have none.
type series struct {
	provider         metric.MeterProvider
	component, label string
}

// taken is the set of series that are registered in this process.
var taken sync.Map

// claim reserves and returns series that no other owner has, so that two limiters, say, do not
// report into the same time series. The first owner of a component gets no label. Each further
// owner is labelled with its prefix, and with a number too if that prefix is taken.
func (o Owner) claim(provider metric.MeterProvider) series {
	own := series{component: o.Component}
	if reflect.ValueOf(provider).Comparable() {
		own.provider = provider
	}
	for n := 1; ; n++ {
		if _, isTaken := taken.LoadOrStore(own, true); !isTaken {
			return own
		}
		own.label = o.Prefix
		if n > 1 {
			own.label = fmt.Sprintf("%s#%d", o.Prefix, n)
		}
	}
}

// Register publishes metrics until the returned function is called. A nil provider publishes nothing.
func Register(provider metric.MeterProvider, owner Owner, metrics ...Metric) (stop func() error, err error) {
	if provider == nil {
		return func() error { return nil }, nil
	}
	own := owner.claim(provider)
	var registered []metric.Registration
	stop = sync.OnceValue(func() (err error) {
		for _, r := range registered {
			err = errors.Join(err, r.Unregister())
		}
		taken.Delete(own)
		return err
	})
	for _, m := range metrics {
		r, err := m.register(provider.Meter("github.com/ginshield/ginshield"), own.label)
		if err != nil {
			return nil, errors.Join(err, stop())
		}
		registered = append(registered, r)
	}
	return stop, nil
}

func (m Metric) instrument(meter metric.Meter) (metric.Observable, error) {
	name := "ginshield." + m.Name
	help, unit := metric.WithDescription(m.Help), metric.WithUnit(m.Unit)
	switch {
	case m.Unit == Seconds:
		return meter.Float64ObservableCounter(name, help, unit)
	case m.Gauge:
		return meter.Int64ObservableGauge(name, help, unit)
	}
	return meter.Int64ObservableCounter(name, help, unit)
}

func (m Metric) register(meter metric.Meter, prefix string) (metric.Registration, error) {
	instrument, err := m.instrument(meter)
	if err != nil {
		return nil, err
	}
	return meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		m.Read(func(value int64, labels ...string) {
			var attrs []attribute.KeyValue
			if prefix != "" {
				attrs = append(attrs, attribute.String("prefix", prefix))
			}
			for i := 0; i+1 < len(labels); i += 2 {
				attrs = append(attrs, attribute.String(labels[i], labels[i+1]))
			}
			switch instrument := instrument.(type) {
			case metric.Float64Observable:
				o.ObserveFloat64(instrument, time.Duration(value).Seconds(), metric.WithAttributes(attrs...))
			case metric.Int64Observable:
				o.ObserveInt64(instrument, value, metric.WithAttributes(attrs...))
			}
		})
		return nil
	}, instrument)
}

// Health returns the gauge that says whether a component is working without its server.
func Health(component string, status func() breaker.Status) Metric {
	return Metric{
		Name: "degraded", Unit: "{component}", Gauge: true,
		Help: "1 while the component works without Redis or memcached.",
		Read: func(report Report) {
			var value int64
			if status().Degraded {
				value = 1
			}
			report(value, "component", component)
		},
	}
}

// ServerErrors returns the counter of a component's outages, and of the calls that its server has refused.
func ServerErrors(component string, status func() breaker.Status) Metric {
	return Metric{
		Name: "server_errors", Unit: "{error}",
		Help: "Outages of Redis or memcached, and calls that they refused.",
		Read: func(report Report) { report(status().Errors, "component", component) },
	}
}
