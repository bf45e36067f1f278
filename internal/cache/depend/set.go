package depend

import (
	"encoding/binary"
	"iter"
	"slices"
)

// Position is a place in the change feed. Later ones are greater.
type Position uint64

// Dependency is one way in which a query's answer can change.
//
// A domain is a list of sets of rows, such as those with "product_id = 7" and those
// whose product_id a writer did not know. Every row that matters is in all the
// domains, so the answer holds while any one of them is free of changes to the aspects.
type Dependency struct {
	Table   string
	Aspects []Aspect
	Domains [][]Rows
}

// On returns the dependency on some aspects of any of these sets of a table's rows.
func On(table string, aspects []Aspect, rows ...Rows) Dependency {
	return Dependency{table, aspects, [][]Rows{rows}}
}

// OnWhole returns the dependency on every write to a table.
func OnWhole(table string) Dependency { return On(table, ReadingAll(), InTable(table)) }

// Set is all that one entry depends on, in its stored form, which is read in place:
//
//	start         8 bytes for its position, 8 for its time, and a field with its incarnation
//	needs         a field; for each, its stamp, a byte of flags, and the fields table and column
//	dependencies  to the end; for each, the fields table and aspects, and a field with one for each domain
//
// A field is a varint length and that many bytes. Hashes and stamps have 8 bytes.
type Set string

const (
	flagInteger = 1 << (iota + 4) // the role is below these
	flagPrimary
	roleMask = flagInteger - 1
)

// Position returns where the feed was before the entry's load.
func (s Set) Position() Position {
	c := cursor(s)
	return Position(c.uint64())
}

// Time returns when the entry's load began, in Unix milliseconds.
func (s Set) Time() int64 {
	c := cursor(s)
	c.uint64()
	return int64(c.uint64())
}

// Incarnation returns that of the entry's Start.
func (s Set) Incarnation() string {
	c := cursor(s)
	c.take(16)
	return string(c.field())
}

func (s Set) parts() (needs, dependencies cursor) {
	c := cursor(s)
	c.take(16)
	c.field()
	needs = c.field()
	return needs, c
}

// Needs yields what writers had to do during the load, and in which period.
func (s Set) Needs() iter.Seq2[Need, Stamp] {
	return func(yield func(Need, Stamp) bool) {
		for c, _ := s.parts(); c != ""; {
			stamp, flags := Stamp(c.uint64()), c.uvarint()
			need := Need{Role: Role(flags & roleMask), Integer: flags&flagInteger != 0, Primary: flags&flagPrimary != 0}
			need.Table, need.Column = string(c.field()), string(c.field())
			if !yield(need, stamp) {
				return
			}
		}
	}
}

// AllNeeds returns what Needs yields.
func (s Set) AllNeeds() (needs []Need, stamps []Stamp) {
	for need, stamp := range s.Needs() {
		needs, stamps = append(needs, need), append(stamps, stamp)
	}
	return needs, stamps
}

// Tables returns the tables that the load read.
func (s Set) Tables() (tables []string) {
	for need := range s.Needs() {
		if !slices.Contains(tables, need.Table) {
			tables = append(tables, need.Table)
		}
	}
	return tables
}

// Widened returns the set with a dependency on every write to its tables.
func (s Set) Widened() Set {
	for _, table := range s.Tables() {
		s += Set(OnWhole(table).appendTo(nil))
	}
	return s
}

// Rows yields every set of rows that the entry depends on, with its table.
func (s Set) Rows() iter.Seq2[string, Rows] {
	return func(yield func(string, Rows) bool) {
		for d := range s.dependencies(AnyChange) {
			for d.domains != "" {
				for domain := d.domains.field(); domain != ""; {
					if !yield(d.table, Rows(domain.uint64())) {
						return
					}
				}
			}
		}
	}
}

// stored is a Dependency in its stored form.
type stored struct {
	table            string
	aspects, domains cursor
}

func (s Set) dependencies(by Strictness) iter.Seq[stored] {
	return func(yield func(stored) bool) {
		for _, c := s.parts(); c != ""; {
			d := stored{string(c.field()), c.field(), c.field()}
			if (by == AnyChange || IsPurges(d.table)) && !yield(d) {
				return
			}
		}
	}
}

// touched reports whether each of the domains has a subject that passes the test.
func (d stored) touched(test func(subject) bool) bool {
	for d.domains != "" {
		if !d.domains.field().anySubject(d.aspects, test) {
			return false
		}
	}
	return true
}

// cursor is the unread part of a stored form. Past its end, it gives zeros.
type cursor string

func (c *cursor) take(n uint64) (taken cursor) {
	n = min(n, uint64(len(*c)))
	taken, *c = (*c)[:n], (*c)[n:]
	return taken
}

func (c *cursor) uint64() uint64 {
	var b [8]byte
	copy(b[:], c.take(8))
	return binary.LittleEndian.Uint64(b[:])
}

func (c *cursor) uvarint() uint64 {
	if *c != "" && (*c)[0] < 0x80 {
		return uint64(c.take(1)[0])
	}
	var b [binary.MaxVarintLen64]byte
	copy(b[:], *c)
	value, n := binary.Uvarint(b[:])
	c.take(uint64(max(n, 1)))
	return value
}

func (c *cursor) field() cursor { return c.take(c.uvarint()) }

// anySubject tests each of the aspects of each set of rows in c.
func (c cursor) anySubject(aspects cursor, test func(subject) bool) bool {
	for c != "" {
		rows := Rows(c.uint64())
		for rest := aspects; rest != ""; {
			if test(subjectOf(rows, Aspect(rest.uint64()))) {
				return true
			}
		}
	}
	return false
}

func appendField[T ~string | ~[]byte](b []byte, field T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(field))), field...)
}

func appendHashes[H ~uint64](b []byte, hashes []H) []byte {
	b = binary.AppendUvarint(b, uint64(8*len(hashes)))
	for _, h := range hashes {
		b = binary.LittleEndian.AppendUint64(b, uint64(h))
	}
	return b
}

// Builder collects dependencies. The zero Builder is empty.
type Builder struct {
	encoded []byte
	seen    map[cursor]bool
}

func (d Dependency) appendTo(b []byte) []byte {
	var buffer [128]byte
	domains := buffer[:0]
	for _, domain := range d.Domains {
		domains = appendHashes(domains, domain)
	}
	return appendField(appendHashes(appendField(b, d.Table), d.Aspects), domains)
}

// Add adds a dependency.
func (b *Builder) Add(d Dependency) { b.add(cursor(d.appendTo(nil))) }

// Include adds the dependencies of another entry, or only those on purges.
func (b *Builder) Include(s Set, by Strictness) {
	for d := range s.dependencies(by) {
		b.add(cursor(appendField(appendField(appendField(nil, d.table), d.aspects), d.domains)))
	}
}

func (b *Builder) add(dependency cursor) {
	if b.seen == nil {
		b.seen = map[cursor]bool{}
	}
	if !b.seen[dependency] {
		b.seen[dependency], b.encoded = true, append(b.encoded, dependency...)
	}
}

// Len returns the size of the dependencies in bytes.
func (b *Builder) Len() int { return len(b.encoded) }

// Known returns a Set of some dependencies alone, for View.Start.
func Known(dependencies ...Dependency) Set { return new(Builder).Set(Start{}, nil, dependencies...) }

// Set returns the Set of a load, with some further dependencies that the Builder does not keep.
func (b *Builder) Set(start Start, needs map[Need]Stamp, further ...Dependency) Set {
	var needsBuffer [128]byte
	encoded := needsBuffer[:0]
	for need, stamp := range needs {
		flags := byte(need.Role)
		if need.Integer {
			flags |= flagInteger
		}
		if need.Primary {
			flags |= flagPrimary
		}
		encoded = append(binary.LittleEndian.AppendUint64(encoded, uint64(stamp)), flags)
		encoded = appendField(appendField(encoded, need.Table), need.Column)
	}
	var setBuffer [512]byte
	set := binary.LittleEndian.AppendUint64(setBuffer[:0], uint64(start.Position))
	set = binary.LittleEndian.AppendUint64(set, uint64(start.Time))
	set = append(appendField(appendField(set, start.Incarnation), encoded), b.encoded...)
	for _, d := range further {
		set = d.appendTo(set)
	}
	return Set(set)
}
