package lookup

import (
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
)

func TestReasonForAMiss(t *testing.T) {
	past, future := time.Now().Add(-time.Hour).UnixMilli(), time.Now().Add(time.Hour).UnixMilli()
	judged := func(verdict depend.Verdict, table string) load.Miss {
		return load.Miss{Reason: load.Invalidated, Judgement: depend.Judgement{Verdict: verdict, Table: table}}
	}
	for _, c := range []struct {
		name string
		miss miss[int]
		want Reason
	}{
		{"never seen", miss[int]{}, First},
		{"gone after its time", miss[int]{lastExpiry: past}, Expired},
		{"gone before its time", miss[int]{lastExpiry: future}, Evicted},
		{"too old", miss[int]{why: load.Miss{Reason: load.Expired}}, Expired},
		{"corrupt", miss[int]{why: load.Miss{Reason: load.Corrupt}}, Evicted},
		{"written", miss[int]{why: judged(depend.Changed, "books"), lastExpiry: past}, Invalidated},
		{"cannot be judged", miss[int]{why: judged(depend.Unknown, "")}, Unavailable},
		{"store is down", miss[int]{why: load.Miss{Reason: load.Unavailable}}, Unavailable},
	} {
		if got := c.miss.reasonSoFar(); got != c.want {
			t.Errorf("%s: got the reason %d, want %d", c.name, got, c.want)
		}
	}
}

func TestKeyThatWaitsTwiceIsOneMissWithItsFirstReason(t *testing.T) {
	rd := &reader[string, int]{counts: &Counts{}}
	who := caller{profile: &rd.profile}
	reads := []keyRead[string, int]{{miss: &miss[int]{}}}
	r := &reads[0]
	r.miss.explain(load.Miss{Reason: load.Expired})
	r.miss.explain(load.Miss{Reason: load.Corrupt})
	rd.countMiss(who, r)
	rd.countMiss(who, r)
	rd.countReasons(who, reads)
	for where, n := range map[string]*Misses{"lookup": &rd.counts.Misses, "profile": &rd.profile.misses} {
		if all, expired := n.All.Load(), n.Reasons[Expired].Load(); all != 1 || expired != 1 {
			t.Errorf("the %s has %d misses, %d of them expired", where, all, expired)
		}
	}
}
