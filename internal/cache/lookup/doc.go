// Package lookup is the cache's read path. Every kind of read (ByID, ByColumn, Query, Func, a scope or a page) is a
// Lookup underneath. The kinds differ only in their Source: how they query, and how they learn what an entry
// depends on.
//
// Start at reader.readLayers in read.go. A read finds its key's entry in memory (memory.go). Writes remove nothing
// from there, so the entry has to be judged:
//
//  1. Under Policy.Near, the read first tries step 3 with a log that may lag.
//  2. It gets a view: a log that knows of every write that has returned.
//  3. If the entry holds by that view, the read is a hit. Otherwise a Bloom filter, if there is one, may know that
//     no row has the key (filter.go).
//  4. A miss waits for a load (miss.go). Package load shares that load among callers, and tries the store. If the
//     store has no usable entry, the load queries the database and records what the answer depends on (source.go).
//     The new entry goes into memory and into the store.
//  5. Before the answer is returned, it may be checked (tenancy.go and check.go).
//
// The other files fall into these groups:
//
//   - Declaring a lookup: env.go, registry.go, reader.go and names.go.
//   - The caller and its context: caller.go, observe.go, borrow.go and transaction.go.
//   - ByID and ByColumn: column.go, rows.go and rowkeys.go.
//   - Scopes: selects.go and shapes.go. Pages: pages.go and render.go.
//   - Filters: scan.go and spellings.go.
//   - Reads that take another way: passthrough.go, dryrun.go, nested.go and warm.go.
//   - Catching a missing Policy.Partition: tenancy.go, trial.go, callbacks.go, learn.go and pagetenancy.go.
//   - Comparing hits with the database: check.go and compare.go.
//   - Invalidating by hand: purge.go. Statistics: counts.go, profile.go and callsite.go.
package lookup
