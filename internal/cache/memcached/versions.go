package memcached

import (
	"cmp"
	"hash/fnv"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Versions is the depend.Tracker and the invalidate.Channel of instances that share only memcached.
//
// Each set of rows has a key that holds a random version. A load notes the versions of what it is known to depend
// on, and of each table that it reads. Its entry is valid while those versions are unchanged, and every read asks
// memcached for them. A writer replaces the versions by its intent before the commit, and deletes them after it.
// Versions are random and not counters, so that a version which was evicted cannot come back with an old value.
type Versions struct {
	Store  *Store
	Prefix string

	fetched map[subject]string // what Batch has read
}

// subject is a set of a table's rows, which has a version key. If Rows is 0, it stands for a change to the whole table.
type subject struct {
	Table string
	Rows  depend.Rows
}

// everything is the subject that every entry depends on, so a change to it invalidates the whole cache.
var everything = subject{Table: fleet.AnyTable}

// anyWriteTo returns the subject that every write to a table changes.
func anyWriteTo(table string) subject { return subject{table, depend.InTable(table)} }

// noted is a version that a load has found. An entry keeps its noted versions, encoded, in Start.Incarnation.
type noted struct {
	subject
	Version depend.Stamp
}

var notes = codec.Must[[]noted]()

func (v *Versions) key(s subject) string {
	return v.Prefix + ":v:" + keytext.Safe(s.Table) + ":" + strconv.FormatUint(uint64(s.Rows), 36)
}

// stampOf returns a nonzero hash of a version, or 0 if the key is missing or holds intents.
func stampOf(value string) depend.Stamp {
	if value == "" || strings.HasPrefix(value, intentPrefix) {
		return 0
	}
	h := fnv.New64a()
	_, _ = h.Write([]byte(value)) // it never fails
	return depend.Stamp(h.Sum64() | 1)
}

// read returns the value of each subject's key. It makes no round trip if Batch has fetched them all.
func (v *Versions) read(subjects []subject) ([]string, error) {
	keys, values := make([]string, len(subjects)), make([]string, len(subjects))
	allFetched := true
	for i, s := range subjects {
		keys[i] = v.key(s)
		value, found := v.fetched[s]
		values[i] = value
		allFetched = allFetched && found
	}
	if allFetched {
		return values, nil
	}
	err := v.Store.Read(keys, values)
	return values, err
}

// readOrMake is read, but gives a new version to each subject that has none. After an error all the values are empty.
func (v *Versions) readOrMake(subjects []subject) []string {
	values, err := v.read(subjects)
	for i := 0; err == nil && i < len(values); i++ {
		if values[i] != "" {
			continue
		}
		err = v.Store.update(v.key(subjects[i]), func(old string) (store.Item, bool) {
			values[i] = cmp.Or(old, keytext.Random())
			return store.Item{Value: values[i]}, old == ""
		})
	}
	if err != nil {
		clear(values)
	}
	return values
}

// Require implements depend.Tracker. The stamp of a ReportWrites need is the version of its table. Any other need
// counts as met, since its lookup has declared it.
func (v *Versions) Require(needs []depend.Need) []depend.Stamp {
	stamps := slices.Repeat([]depend.Stamp{1}, len(needs))
	for i, need := range needs {
		if need.Role == depend.ReportWrites {
			stamps[i] = stampOf(v.readOrMake([]subject{anyWriteTo(need.Table)})[0])
		}
	}
	return stamps
}

// Sync implements depend.Tracker.
func (v *Versions) Sync(time.Time) depend.View { return v }

// Start implements depend.View.
func (v *Versions) Start(known []depend.Dependency) depend.Start {
	start := depend.Start{Time: time.Now().UnixMilli(), Position: depend.Position(time.Now().UnixMicro())}
	subjects := []subject{everything}
	for _, d := range known {
		subjects = append(subjects, subject{Table: d.Table})
		for _, rows := range slices.Concat(d.Domains...) {
			subjects = append(subjects, subject{d.Table, rows})
		}
	}
	found := make([]noted, len(subjects))
	for i, value := range v.readOrMake(subjects) {
		found[i] = noted{subjects[i], stampOf(value)}
		start.Verdict = max(start.Verdict, verdictOn(value, found[i].Version))
	}
	encoded, _ := notes.Append(nil, &found) // only a cyclic value fails
	start.Incarnation = string(encoded)
	if start.Verdict == depend.Current {
		start.Version = uint64(stampOf(start.Incarnation))
	}
	return start
}

// notedIn returns the versions that an entry's load has noted. If they cannot be decoded, the result has a version
// that never matches.
func notedIn(set *depend.Set) (all []noted) {
	if err := notes.Decode(set.Incarnation, &all); err != nil {
		all = []noted{{subject: everything}}
	}
	for _, need := range set.Needs {
		if need.Role == depend.ReportWrites {
			all = append(all, noted{anyWriteTo(need.Table), need.Stamp})
		}
	}
	return all
}

func subjectsOf(all []noted) (subjects []subject) {
	for _, n := range all {
		subjects = append(subjects, n.subject)
	}
	return subjects
}

// Judge implements depend.View.
func (v *Versions) Judge(set *depend.Set, _ *depend.Memo, by depend.Strictness) (j depend.Judgement) {
	then := slices.DeleteFunc(notedIn(set), func(n noted) bool {
		return n.subject != everything && !by.Covers(n.Table)
	})
	now, err := v.read(subjectsOf(then))
	if err != nil {
		return depend.Judgement{Verdict: depend.Unknown}
	}
	for i, n := range then {
		if verdict := verdictOn(now[i], n.Version); verdict > j.Verdict {
			j = depend.Judgement{Verdict: verdict, Table: n.Table}
		}
	}
	return j
}

// verdictOn judges one subject by the present value of its key, and the version that a load noted for it.
func verdictOn(value string, then depend.Stamp) depend.Verdict {
	for _, deadline := range intentsIn(value) {
		if time.Since(deadline.Add(-intentTTL)) >= depend.CommitWait {
			return depend.Unknown
		}
	}
	switch {
	case strings.HasPrefix(value, intentPrefix):
		return depend.Committing
	case then == 0 || stampOf(value) != then:
		return depend.Changed
	}
	return depend.Current
}

// Batch implements depend.View.
func (v *Versions) Batch(sets []*depend.Set) depend.View {
	fetched := map[subject]string{}
	for _, set := range sets {
		for _, n := range notedIn(set) {
			fetched[n.subject] = ""
		}
	}
	subjects := slices.Collect(maps.Keys(fetched))
	values, err := v.read(subjects)
	if err != nil {
		return v
	}
	for i, s := range subjects {
		fetched[s] = values[i]
	}
	return &Versions{Store: v.Store, Prefix: v.Prefix, fetched: fetched}
}

// AwaitCommit implements depend.View.
func (v *Versions) AwaitCommit(set *depend.Set) {
	verdict := func() depend.Verdict { return v.Judge(set, nil, depend.AnyChange).Verdict }
	if set.Incarnation == "" { // the set has not been loaded yet, and so has no noted versions
		verdict = func() depend.Verdict { return v.Start(set.Dependencies).Verdict }
	}
	deadline := time.Now().Add(depend.CommitWait)
	for verdict() == depend.Committing && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
}
