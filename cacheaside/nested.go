package cacheaside

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch"
)

// readForLoad is the read of a lookup that a loader has called. The answers may come from
// the cache, with no SQL for that load to record, so it is told what they depend on.
func (rd *reader[V, K]) readForLoad(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	parent := who.parent
	if parent.Transcribe != nil { // to a trial, another tenant's entry is as good as other SQL
		parent.Transcribe(gormwatch.Sent{SQL: rd.source.name, Args: []any{who.tenant}})
	}
	records := parent.RecordsFor(rd.cache.plugin)
	for i := 0; rd.policy.MaxStale > 0 && i < len(reads); i++ {
		strict := *reads[i].lifetime
		strict.MaxStale, reads[i].lifetime = 0, &strict // the load's result would outlast it
	}
	var err error
	if records {
		rd.recordRows(parent, reads)
	} else {
		err = parent.Reads(rd.source.tables...)
	}
	if err == nil {
		err = rd.readLayers(ctx, who, reads)
	}
	for i := 0; err == nil && i < len(reads); i++ {
		r := &reads[i]
		if r.entry.Timed {
			parent.Timed.Store(true)
		}
		switch {
		case r.uncacheable || r.err != nil && !errors.Is(r.err, gorm.ErrRecordNotFound):
			parent.Uncacheable.Store(true)
		case r.entry.Dependencies == "" && rd.source.kind != ofFunc: // its rows are recorded above
		case records:
			scope := rd.source.scope
			parent.Recorder.Entry(r.entry.Dependencies, invalidate.ScopeVersion(scope), invalidate.KeyVersion(scope, r.names.folded))
		default:
			err = parent.Reads(r.entry.Dependencies.Tables()...)
		}
	}
	if err != nil {
		parent.Uncacheable.Store(true) // the loader may swallow it
	}
	return err
}

// recordRows records the rows under the keys. For a Query that is what its filter depends on, if it has one.
func (rd *reader[V, K]) recordRows(parent *gormwatch.Load, reads []keyRead[V, K]) {
	col := rd.source.column
	if col == nil || rd.source.kind == ofRows && !rd.source.keyed() && rd.filter == nil {
		return
	}
	texts := make([]string, len(reads))
	for i := range reads {
		texts[i] = colkey.TextOf(reads[i].key)
	}
	aspects := depend.Reading(col.field.DBName)
	if rd.source.keyed() {
		aspects = depend.ReadingAll()
	}
	parent.Recorder.Rows(col.values(), aspects, texts)
	parent.Recorder.Whole(rd.source.queried, "it is in the DependsOn of "+rd.source.name+", which the loader calls")
}
