package memcached

import (
	"errors"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/testutil"
)

// instance is a Member that ticks only when the test says, and its Versions.
type instance struct {
	tracker
	member *Member
}

// join returns an instance of the database "shop" that has not ticked yet.
func join(t *testing.T, server *testutil.Server) instance {
	v := newTracker(t, server)
	m := NewMember(v.Store, config.Prefix, background.NewGroup(), testutil.Quiet)
	m.invalidator = invalidate.New(invalidate.Config{
		Channel:   v.Versions,
		Needs:     fleet.NewNeeds(0),
		Member:    m,
		Journal:   func(*invalidate.ChangeSet) {},
		Finishing: background.NewGroup(),
	})
	m.signKey = config.Prefix + ":alive:shop"
	return instance{v, m}
}

// tickAfter ticks as if some time had passed, by moving the member's own times back.
func (in instance) tickAfter(passed time.Duration) {
	in.t.Helper()
	m := in.member
	for _, at := range []*time.Time{&m.arrivedAt, &m.signedAt, &m.renewedAt, &m.resumedAt} {
		if !at.IsZero() {
			*at = at.Add(-passed)
		}
	}
	check(in.t, m.tick())
}

func (in instance) expectTrust(when string, want bool) {
	in.t.Helper()
	if got := in.member.Recovered(in.Store.Outages()); got != want {
		in.t.Errorf("%s: trusted is %v, want %v", when, got, want)
	}
}

func TestFirstInstanceInvalidatesWhatWasCachedBeforeIt(t *testing.T) {
	in := join(t, testutil.Memcached(t))
	old := in.loadRow(7)
	in.expectTrust("before Arrive", false)
	in.member.Arrive("shop")
	in.expectTrust("after Arrive", true)
	in.expect("an entry from before the start", old, depend.Changed)
}

func TestNewInstanceKeepsTheCacheOnceAPeerShowsThatItRuns(t *testing.T) {
	server := testutil.Memcached(t)
	peer, in := join(t, server), join(t, server)
	peer.tickAfter(0)
	entry := peer.loadRow(7)
	in.tickAfter(0)
	in.expectTrust("after an old sign of life", false)

	peer.tickAfter(fleet.HeartbeatEvery)
	in.tickAfter(0)
	in.expectTrust("after a fresh sign", true)
	in.expect("the peer's entry", entry, depend.Current)
}

func TestNewInstanceInvalidatesEverythingIfItsPeerStaysSilent(t *testing.T) {
	server := testutil.Memcached(t)
	peer, in := join(t, server), join(t, server)
	peer.tickAfter(0)
	entry := peer.loadRow(7)
	in.tickAfter(0)
	in.tickAfter(signLife)
	in.expectTrust("after the wait", true)
	in.expect("the peer's entry", entry, depend.Changed)
}

func TestAfterAnOutageTrustWaitsASecondForTheOthers(t *testing.T) {
	in := join(t, testutil.Memcached(t))
	in.tickAfter(0)
	in.Store.Trip(errors.New("no answer"))
	testutil.Eventually(t, "memcached is back", in.Store.Up)
	in.tickAfter(0)
	in.expectTrust("just after the outage", false)
	in.tickAfter(fleet.HeartbeatEvery)
	in.expectTrust("a second later", true)
}

func TestOpenIntentIsRenewedBeforeItExpires(t *testing.T) {
	in := join(t, testutil.Memcached(t))
	in.tickAfter(0)
	set := in.member.invalidator.NewChangeSet()
	set.Purge("items", row(7))
	in.member.invalidator.NewIntent().Prepare(set, invalidate.Untracked)
	check(t, in.Store.client.Delete(in.keyOfRow7()))

	in.tickAfter(intentTTL / 3)
	in.expect("the row", in.loadRow(7), depend.Unknown)
}

func TestAnotherProtocolStopsCachingUntilAnOperatorDeletesTheKey(t *testing.T) {
	in := join(t, testutil.Memcached(t))
	in.tickAfter(0)
	entry := in.loadRow(7)
	foreignKey := config.Prefix + fleet.ForeignKey
	check(t, in.Store.Write(store.Item{Key: foreignKey, Value: intentPrefix + "long:1;"}))
	in.tickAfter(fleet.HeartbeatEvery)
	in.expectTrust("after an intent that this protocol may have written", true)

	check(t, in.Store.Write(store.Item{Key: foreignKey, Value: "a version"}))
	in.tickAfter(fleet.HeartbeatEvery)
	in.expectTrust("after a load by another protocol", false)
	in.tickAfter(time.Hour)
	if !in.member.Mixed() {
		t.Error("the other protocol is forgotten when it goes quiet")
	}

	check(t, in.Store.client.Delete(config.Prefix+mixedKey))
	in.tickAfter(fleet.HeartbeatEvery)
	in.expectTrust("after the key is deleted", true)
	in.expect("an entry from before", entry, depend.Changed)
}
