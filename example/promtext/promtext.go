// Package promtext is a MeterProvider that writes Prometheus's text format. It knows only the
// instruments of package metrics, and serves the example and the tests.
//
// A real program would use the OpenTelemetry SDK and its Prometheus exporter, which give the
// same series. Importing those here would make every user take our versions of them.
package promtext

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
)

// Provider is a metric.MeterProvider, and an http.Handler that serves its metrics. Its zero value is ready to use,
// and it is safe for concurrent use.
type Provider struct {
	noop.MeterProvider
	callbacks sync.Map // its keys are *registration
}

// Meter implements metric.MeterProvider.
func (p *Provider) Meter(string, ...metric.MeterOption) metric.Meter { return meter{provider: p} }

// String collects the current values of all metrics, and returns them in Prometheus's text format.
func (p *Provider) String() string {
	o := observer{samples: map[family][]string{}}
	for r := range p.callbacks.Range {
		_ = r.(*registration).callback(context.Background(), o) // ginshield's callbacks never fail
	}
	var text strings.Builder
	byName := func(a, b family) int { return strings.Compare(a.name, b.name) }
	for _, f := range slices.SortedFunc(maps.Keys(o.samples), byName) {
		slices.Sort(o.samples[f])
		samples := strings.Join(o.samples[f], "")
		fmt.Fprintf(&text, "# HELP %s %s\n# TYPE %[1]s %[3]s\n%s", f.name, f.help, f.kind, samples)
	}
	return text.String()
}

func (p *Provider) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	_, _ = io.WriteString(w, p.String()) // fails only if the client has gone
}

// family is Prometheus's word for the series of one instrument.
type family struct{ name, help, kind string }

func newFamily(name, help, unit, kind string) family {
	name = strings.ReplaceAll(name, ".", "_")
	if unit == "s" {
		name += "_seconds"
	}
	if kind == "counter" {
		name += "_total"
	}
	return family{name, help, kind}
}

type intCounter struct {
	noop.Int64ObservableCounter
	family
}

type gauge struct {
	noop.Int64ObservableGauge
	family
}

type floatCounter struct {
	noop.Float64ObservableCounter
	family
}

func (f family) describe() family { return f }

type described interface{ describe() family }

type meter struct {
	noop.Meter
	provider *Provider
}

func (meter) Int64ObservableCounter(
	name string, opts ...metric.Int64ObservableCounterOption,
) (metric.Int64ObservableCounter, error) {
	cfg := metric.NewInt64ObservableCounterConfig(opts...)
	return intCounter{family: newFamily(name, cfg.Description(), cfg.Unit(), "counter")}, nil
}

func (meter) Int64ObservableGauge(
	name string, opts ...metric.Int64ObservableGaugeOption,
) (metric.Int64ObservableGauge, error) {
	cfg := metric.NewInt64ObservableGaugeConfig(opts...)
	return gauge{family: newFamily(name, cfg.Description(), cfg.Unit(), "gauge")}, nil
}

func (meter) Float64ObservableCounter(
	name string, opts ...metric.Float64ObservableCounterOption,
) (metric.Float64ObservableCounter, error) {
	cfg := metric.NewFloat64ObservableCounterConfig(opts...)
	return floatCounter{family: newFamily(name, cfg.Description(), cfg.Unit(), "counter")}, nil
}

func (m meter) RegisterCallback(callback metric.Callback, _ ...metric.Observable) (metric.Registration, error) {
	r := &registration{provider: m.provider, callback: callback}
	m.provider.callbacks.Store(r, true)
	return r, nil
}

type registration struct {
	noop.Registration
	provider *Provider
	callback metric.Callback
}

func (r *registration) Unregister() error {
	r.provider.callbacks.Delete(r)
	return nil
}

type observer struct {
	noop.Observer
	samples map[family][]string
}

func (o observer) ObserveInt64(instrument metric.Int64Observable, value int64, opts ...metric.ObserveOption) {
	o.add(instrument.(described).describe(), strconv.FormatInt(value, 10), opts)
}

func (o observer) ObserveFloat64(instrument metric.Float64Observable, value float64, opts ...metric.ObserveOption) {
	o.add(instrument.(described).describe(), strconv.FormatFloat(value, 'g', -1, 64), opts)
}

var labelEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

func (o observer) add(f family, value string, opts []metric.ObserveOption) {
	var labels []string
	attributes := metric.NewObserveConfig(opts).Attributes()
	for _, a := range attributes.ToSlice() {
		labels = append(labels, string(a.Key)+`="`+labelEscapes.Replace(a.Value.AsString())+`"`)
	}
	series := f.name
	if len(labels) > 0 {
		series += "{" + strings.Join(labels, ",") + "}"
	}
	o.samples[f] = append(o.samples[f], series+" "+value+"\n")
}
