package load

// batch is flights that wait for one slot, and go out as one query.
type batch[K comparable] struct {
	caller  Caller
	flights []*Flight[K]
}

// batcher gathers flights into batches. A batch starts to wait for a slot as
// soon as it has one flight, and takes more until it gets the slot or is full.
// So batching adds no delay: on an idle instance a batch is one key, and batches
// grow only as the database falls behind.
//
// It is guarded by the mutex of the flights that it belongs to.
type batcher[K comparable] struct {
	size      int
	open      map[string]*batch[K] // by tenant
	unstarted []*batch[K]          // made, and not yet waiting for a slot
}

func (bs *batcher[K]) add(f *Flight[K]) {
	b := bs.open[f.caller.Tenant]
	if b == nil || len(b.flights) == bs.size {
		b = &batch[K]{caller: f.caller}
		bs.open[f.caller.Tenant], bs.unstarted = b, append(bs.unstarted, b)
	}
	b.flights = append(b.flights, f)
}

// close keeps further flights out of a batch.
func (bs *batcher[K]) close(b *batch[K]) {
	if bs.open[b.caller.Tenant] == b {
		delete(bs.open, b.caller.Tenant)
	}
}

func (bs *batcher[K]) takeUnstarted() []*batch[K] {
	unstarted := bs.unstarted
	bs.unstarted = nil
	return unstarted
}
