package telemetry

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil"
)

const (
	alertsFile = docs + "/monitoring/alerts.yml"
	casesFile  = "testdata/alerts_test.yml"
)

func promtool(t *testing.T, args ...string) {
	t.Helper()
	program := testutil.Need(t, "promtool", "prometheus")
	out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestPromtoolAcceptsTheAlerts(t *testing.T) {
	promtool(t, "check", "rules", "--lint-fatal", alertsFile)
}

func TestAlertsFireOnTroubleAndOnlyThen(t *testing.T) {
	promtool(t, "test", "rules", casesFile)
}

func TestEveryAlertHasACaseAndIsOnThePage(t *testing.T) {
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(t, alertsFile), -1)
	if len(alerts) == 0 {
		t.Fatal("there are no alerts")
	}
	for _, alert := range alerts {
		name := alert[1]
		if !strings.Contains(read(t, casesFile), "alertname: "+name+"\n        exp_alerts:\n") {
			t.Error(name, "has no case in which it fires")
		}
		if !strings.Contains(read(t, docs, "monitoring.md"), "| `"+name+"` |") {
			t.Error(name, "is not in the page's table")
		}
	}
}
