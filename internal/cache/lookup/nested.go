package lookup

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// readForLoad is the read of a lookup that a loader has called. The answers may come from
// the cache, with no SQL for that load to record, so it is told what they depend on.
func (rd *reader[V, K]) readForLoad(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	parent := who.parent
	if parent.Transcribe != nil { // to a trial, another tenant's entry is as good as other SQL
		parent.Transcribe(readpath.Sent{SQL: rd.source.Name, Args: []any{who.tenant}})
	}
	parent.NoteOrdering(readset.AnyRows) // which may be so of the entries, as may IgnoreColumns
	if rd.source.Kind == OfFunc {
		parent.NoteOrdering(readset.Unrepeatable)
	}
	records := parent.RecordsFor(rd.env.Handle)
	for i := 0; rd.policy.Lifetime.MaxStale > 0 && i < len(reads); i++ {
		strict := *reads[i].lifetime
		strict.MaxStale, reads[i].lifetime = 0, &strict // the load's result would outlast it
	}
	var err error
	if records {
		rd.expectIn(parent, reads)
	} else {
		err = parent.Reads(rd.source.Tables...)
	}
	if err == nil {
		err = rd.readLayers(ctx, who, reads)
	}
	for i := 0; err == nil && i < len(reads); i++ {
		r := &reads[i]
		if r.entry != nil && r.entry.Timed {
			parent.Timed.Store(true)
		}
		switch {
		case r.uncacheable || r.err != nil && !errors.Is(r.err, gorm.ErrRecordNotFound):
			parent.Uncacheable.Store(true)
		case r.entry == nil: // the filter has answered
		case records:
			parent.Recorder.Entry(&r.entry.Set)
		default:
			err = parent.Reads(r.entry.Set.Tables()...)
		}
	}
	if err != nil {
		parent.Uncacheable.Store(true) // the loader may swallow it
	}
	return err
}

// tellLoaderOfSecrets marks the load that has been given one, even if its loader has not passed its context on.
func tellLoaderOfSecrets[V any, K comparable](who caller, reads []keyRead[V, K]) {
	for i := range reads {
		if reads[i].entry == nil || !reads[i].entry.Secret {
			continue
		}
		loader := who.parent
		if loader == nil {
			loader = readpath.Running()
		}
		if loader != nil {
			loader.Secret.Store(true)
		}
		return
	}
}

// expectIn tells a load of the table that holds the keys, and of what the filter's answers depend on.
func (rd *reader[V, K]) expectIn(parent *readpath.Load, reads []keyRead[V, K]) {
	if rd.source.Kind == OfRows {
		parent.Recorder.Expect(depend.Reporting(rd.source.Column.Table()))
		parent.Recorder.Whole(rd.source.Queried, "it is in the DependsOn of "+rd.source.Name+", which the loader calls")
	}
	var needs []depend.Need
	var absences []depend.Dependency
	for i := range reads {
		if p, ok := rd.probeOf(&reads[i]); ok {
			needs = []depend.Need{p.filter.column.need(depend.AnnounceKeys)} // the reads have one filter
			absences = append(absences, p.filter.dependency(p.text))
		}
	}
	parent.Recorder.Expect(needs, absences...)
}
