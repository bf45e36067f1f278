package conns

import "context"

// Chain classifies GORM's chains of callbacks by what they do with their SQL.
type Chain int

const (
	// Writes covers Create, Update, Delete and Exec.
	Writes Chain = iota
	// Scans covers Find, First and the like, which read the rows and close them inside the callback.
	Scans
	// LeavesRowsOpen covers Rows, Row and Scan, whose rows are still open when the callback returns.
	LeavesRowsOpen
)

type seenContext struct{ context.Context }

// MarkSeen marks the context of SQL that the plugin has watched already, or that is its own. The plugin's pool and
// transaction pass such SQL on as it is.
func MarkSeen(ctx context.Context) context.Context { return seenContext{ctx} }

// Unmark removes the mark of MarkSeen, and reports whether ctx had it. A context that was derived from a marked one
// does not have the mark.
func Unmark(ctx context.Context) (_ context.Context, wasSeen bool) {
	if seen, ok := ctx.(seenContext); ok {
		return seen.Context, true
	}
	return ctx, false
}
