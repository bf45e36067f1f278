package codec

import "encoding/binary"

type writer struct {
	bytes []byte
	depth int
	err   error
	// sortsMaps sorts the entries of each map, so that equal maps give equal bytes.
	sortsMaps bool
}

func (w *writer) uint(n uint64) { w.bytes = binary.AppendUvarint(w.bytes, n) }

func (w *writer) int(n int64) { w.bytes = binary.AppendVarint(w.bytes, n) }

func (w *writer) string(s string) {
	w.uint(uint64(len(s)))
	w.bytes = append(w.bytes, s...)
}

// open starts a pointer, slice or map of n elements. If it returns true, the caller must write the elements and
// then call close.
func (w *writer) open(isNil bool, n int) bool {
	if w.depth == maxDepth {
		w.err = errTooDeep
	}
	if isNil || w.err != nil {
		w.uint(0)
		return false
	}
	w.uint(uint64(n) + 1)
	w.depth++
	return true
}

func (w *writer) close() { w.depth-- }

// reader consumes what a writer has written. Once it has failed, it returns only zero values.
type reader struct {
	rest   string
	depth  int
	failed bool
}

func (r *reader) fail() { r.failed, r.rest = true, "" }

func (r *reader) uint() (n uint64) {
	for i := 0; i < len(r.rest) && i < binary.MaxVarintLen64; i++ {
		b := r.rest[i]
		n |= uint64(b&0x7f) << (7 * i)
		if b < 0x80 {
			r.rest = r.rest[i+1:]
			return n
		}
	}
	r.fail()
	return 0
}

func (r *reader) int() int64 {
	n := r.uint()
	return int64(n>>1) ^ -int64(n&1)
}

func (r *reader) take(n uint64) string {
	if n > uint64(len(r.rest)) {
		r.fail()
		return ""
	}
	s := r.rest[:n]
	r.rest = r.rest[n:]
	return s
}

func (r *reader) string() string { return r.take(r.uint()) }

// open mirrors writer.open. Every element takes a byte at least, which bounds
// what a corrupt length can allocate.
func (r *reader) open() (n int, ok bool) {
	count := r.uint()
	if count == 0 {
		return 0, false
	}
	if count-1 > uint64(len(r.rest)) || r.depth == maxDepth {
		r.fail()
		return 0, false
	}
	r.depth++
	return int(count - 1), true
}

func (r *reader) close() { r.depth-- }
