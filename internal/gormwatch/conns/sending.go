package conns

import "context"

// Chain is the kind of one of GORM's chains of callbacks, by what it does with its SQL.
type Chain int

const (
	// Writes is the kind of Create, Update, Delete and Exec.
	Writes Chain = iota
	// Scans is that of Find and First, which read the rows and close them.
	Scans
	// HandsOut is that of Rows, Row and Scan, whose rows are still open when the callback returns.
	HandsOut
)

type seenContext struct{ context.Context }

// MarkSeen marks the context of SQL that the plugin has watched already, or that is its own. The plugin's pool and
// transaction pass such SQL on as it is.
func MarkSeen(ctx context.Context) context.Context { return seenContext{ctx} }

// Unmark undoes MarkSeen. Any other context is returned as it is.
func Unmark(ctx context.Context) (_ context.Context, wasSeen bool) {
	if seen, ok := ctx.(seenContext); ok {
		return seen.Context, true
	}
	return ctx, false
}
