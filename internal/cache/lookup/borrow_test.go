package lookup

import (
	"context"
	"testing"
	"testing/synctest"
)

type userKey struct{}

func TestBorrowedContextLosesTheCallersValuesWhenGivenBack(t *testing.T) {
	ctx, giveBack := borrow(context.WithValue(t.Context(), userKey{}, "ada"))
	if user := ctx.Value(userKey{}); user != "ada" || ctx.Err() != nil {
		t.Errorf("while borrowed: %v, %v", user, ctx.Err())
	}
	giveBack()
	if user := ctx.Value(userKey{}); user != nil || ctx.Err() == nil {
		t.Errorf("once given back: %v, %v", user, ctx.Err())
	}
}

func TestBorrowedContextEndsWithTheCallers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		callers, cancel := context.WithCancel(t.Context())
		ctx, giveBack := borrow(callers)
		defer giveBack()
		cancel()
		synctest.Wait()
		if ctx.Err() == nil {
			t.Error("it goes on")
		}
	})
}
