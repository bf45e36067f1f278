package faults

import (
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestTwoDatabasesOnOnePrefix(t *testing.T) {
	t.Parallel()
	client := clientsOf(testutil.Redis(t).Addr)
	production := newFleet(t, client, true)
	stop := production.startLoad()
	defer stop()
	time.Sleep(phase) // so that the same rows have other stocks

	staging := newFleet(t, client, true)
	stopStaging := staging.startLoad()
	defer stopStaging()
	staging.awaitRecovery()
	time.Sleep(phase)
	stop()
	stopStaging()
	for _, f := range []*fleet{production, staging} {
		f.history.Verify(t)
		f.expectNoLogOf(logEmptied)
	}
}
