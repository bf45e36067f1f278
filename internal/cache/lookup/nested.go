package lookup

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// readForLoad is a read that the loader of another load, the parent, has made. The answers may come from the cache,
// with no SQL for the parent to record, so readForLoad tells the parent what they depend on.
func (rd *reader[V, K]) readForLoad(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	parent := who.parent
	if parent.Transcribe != nil { // in a trial, reading another tenant's entry counts as sending other SQL
		parent.Transcribe(readpath.Sent{SQL: rd.source.Name, Args: []any{who.tenant}})
	}
	// The entries may depend on the order of rows, or be under IgnoreColumns, so checks must allow for any write.
	parent.NoteOrdering(readset.AnyRows)
	if rd.source.Kind == OfFunc {
		parent.NoteOrdering(readset.Unrepeatable)
	}
	records := parent.RecordsFor(rd.env.Handle)
	if rd.policy.Lifetime.MaxStale > 0 { // the parent's entry would hold an outdated value for longer than MaxStale
		for i := range reads {
			strict := *reads[i].lifetime
			strict.MaxStale = 0
			reads[i].lifetime = &strict
		}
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
		parent.Uncacheable.Store(true) // the parent's loader may swallow the error
	}
	return err
}

// tellLoaderOfSecrets marks the load that has made a read as Secret, if one of the answers is. It finds that load
// even if the loader has not passed its context on.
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

// expectIn tells the parent, before the read, which tables the lookup relies on, and what an answer from the filter
// would depend on, since such an answer comes with no entry.
func (rd *reader[V, K]) expectIn(parent *readpath.Load, reads []keyRead[V, K]) {
	if rd.source.Kind == OfRows {
		parent.Recorder.Expect(depend.Reporting(rd.source.Column.Table()))
		parent.Recorder.Whole(rd.source.Queried, "it is in the DependsOn of "+rd.source.Name+", which the loader calls")
	}
	var needs []depend.Need
	var absences []depend.Dependency
	for i := range reads {
		if p, ok := rd.probeOf(&reads[i]); ok {
			needs = []depend.Need{p.filter.column.need(depend.AnnounceKeys)} // all the reads have the same filter
			absences = append(absences, p.filter.dependency(p.text))
		}
	}
	parent.Recorder.Expect(needs, absences...)
}
