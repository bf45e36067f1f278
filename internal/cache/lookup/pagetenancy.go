package lookup

import (
	"context"
	"slices"

	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch"
)

// A page's handler gets none of its caller's context values, and one that asks for a value just does without. But
// a GORM callback that finds no tenant reads every tenant's rows, and so does a lookup whose Partition finds
// none. So the keys that those two ask for are noted, and are checked as in tenancy.go. There are no trials,
// which would run the handler many times.

// watchHandler makes a load that of a handler.
func (rd *reader[V, K]) watchHandler(ctx context.Context, watched *gormwatch.Load) {
	task, _ := ctx.Value(pageTaskKey).(*pageTask[V, K])
	isHidden := func(key any) bool { return ctx.Value(key) == nil && !task.who.isPartitionedBy(key) }
	onModel := func(model *schema.Schema) {
		if slices.Contains(*rd.asked.models.Load(), model) {
			return
		}
		_, asked := rd.env.buildSQL(model, task.who.values)
		for _, v := range asked {
			if isHidden(v.key) {
				rd.asked.note(v.key)
			}
		}
		rd.asked.noteModel(model)
	}
	watched.Handler = &gormwatch.Handler{
		OnModel:  onModel,
		Bypasses: func(ctx context.Context) bool { return readOptionsOf(ctx).bypass },
		OnPartition: func(key any) {
			if isHidden(key) {
				rd.asked.noteAsMattering(key)
			}
		},
	}
}

func (a *askedKeys) noteAsMattering(key any) {
	a.note(key)
	for _, k := range *a.keys.Load() {
		if k.key == key {
			k.matters.Store(true)
		}
	}
}

// tellHandlerOfTenancy follows a read that a page's handler has made, which may have been a hit.
func (rd *reader[V, K]) tellHandlerOfTenancy(who caller) {
	for _, v := range who.values {
		who.parent.Handler.OnPartition(v.key)
	}
	if rd.asked == nil {
		return
	}
	for _, model := range *rd.asked.models.Load() {
		who.parent.Handler.OnModel(model)
	}
}

// Mistake returns an error if a value in a caller's context would have changed what the handler has read.
// Ask it before any page is sent. Once it has failed, Get lets such callers go past the cache.
func (p Pages[V, K]) Mistake(ctx context.Context) error {
	p.lookup.checkCallbacks(ctx)
	return p.lookup.asked.mistakeIn(ctx)
}
