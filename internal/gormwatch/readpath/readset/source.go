package readset

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// source is one use of a table in a SELECT. A table that is joined to itself is two.
type source struct {
	sqlscan.Source
	block  *sqlscan.Block
	schema *dbschema.Table

	read     map[string]bool     // the columns that the query uses in any way
	deciding map[string]bool     // those that decide which rows it returns, and in what order
	domains  map[string][]string // for some columns, the values that the rows which matter have
	// origins gives, for each column in domains, the column whose condition has listed the values.
	origins map[string]column
	// usedBy holds the other sources whose ON clauses use this one. It has a nil for each deciding use elsewhere.
	usedBy []*source

	// key is the column of the result that tells which of this source's rows the result holds, or nil.
	key *resultColumn
	// attached is true if the source is left-joined by its primary key, and only adds columns to rows that are
	// returned in any case. Its key is then the column that points to it.
	attached bool
	// paged is true if the query is a later page of a list that is sorted by this source's integer key. A list may
	// have many such pages, and an insert at its end should leave them cached.
	paged bool
	// split is set if the source is confined to the keys of a batch; see batch.go.
	split split
}

// column is a column of one source.
type column struct {
	source *source
	name   string
}

func (c column) class() dbschema.Class { return c.source.schema.Columns[c.name].Class }

func (s *source) has(name string) bool {
	_, ok := s.schema.Columns[name]
	return ok
}

// use notes that the query reads a column. A derived column, such as a generated one, counts as all columns, since
// an update of any may change it.
func (s *source) use(name string, decides bool) {
	if s.schema.Columns[name].Derived {
		name = allColumns
	}
	s.read[name] = true
	if decides {
		s.deciding[name] = true
	}
}

// ignore forgets that the query reads some columns.
func (s *source) ignore(ignored Columns) {
	for name := range s.schema.Columns {
		if !ignored.Has(s.Name, name) {
			continue
		}
		for _, columns := range []map[string]bool{s.read, s.deciding} {
			for other := range s.schema.Columns {
				if columns[allColumns] {
					columns[other] = true
				}
			}
			delete(columns, allColumns)
			delete(columns, name)
		}
	}
}

// aspects returns the aspects of a row that a reader of the given columns depends on.
func (s *source) aspects(columns map[string]bool) []depend.Aspect {
	for name := range s.schema.Columns {
		if !columns[name] && !columns[allColumns] {
			return depend.Reading(slices.Sorted(maps.Keys(columns))...)
		}
	}
	return depend.ReadingAll()
}

// domainColumns returns the columns whose domains are worth keeping. If the primary key has a domain, no other is
// needed.
func (s *source) domainColumns() []string {
	if s.confinedByKey() {
		return []string{s.schema.Primary}
	}
	return slices.Sorted(maps.Keys(s.domains))
}

func (s *source) confinedByKey() bool {
	_, confined := s.domains[s.schema.Primary]
	return confined
}

// valuesOf returns the need that has writers publish a column's old and new values.
func (s *source) valuesOf(name string) depend.Need {
	c := s.schema.Columns[name]
	return depend.Need{
		Role:    depend.GiveValues,
		Table:   s.Name,
		Column:  c.Name,
		Integer: c.Class == dbschema.Integer,
		Primary: name == s.schema.Primary,
	}
}

// needs returns what writers must be publishing by the time that the SELECT runs.
func (s *source) needs() (needs []depend.Need) {
	for _, name := range s.domainColumns() {
		needs = append(needs, s.valuesOf(name))
	}
	// Writers also find a row's other values by its primary key.
	if s.schema.Primary != "" && (s.key != nil || len(needs) > 0) {
		needs = append(needs, s.valuesOf(s.schema.Primary))
	}
	return needs
}

// dependencies returns the ways in which a write to the source can change the answer: through the rows that were
// returned, and through the rows of its domains. Call it once the rows have been read.
func (s *source) dependencies() (dependencies []depend.Dependency) {
	keys, known := s.key.values()
	table, primary := s.Name, s.schema.Primary
	if known && s.attached {
		return []depend.Dependency{depend.On(table, s.aspects(s.read), depend.AmongOrUnknown(table, primary, keys)...)}
	}
	if known && len(keys) > 0 {
		returned := append(depend.Among(table, primary, keys), depend.OldUnknown(table, primary))
		dependencies = append(dependencies, depend.On(table, s.aspects(s.read), returned...))
	}
	return append(dependencies, depend.Dependency{
		Table:   table,
		Aspects: s.aspects(s.decidedBy(known)),
		Domains: s.rowsThatMatter(known),
	})
}

// decidedBy returns the columns whose updates matter in any row of the domain.
func (s *source) decidedBy(keysKnown bool) map[string]bool {
	if keysKnown {
		return s.deciding
	}
	return s.read
}

// hints returns the needs that tell writers which columns decide the query. An update of such a column then
// publishes the domains of its rows, and so does not invalidate the entries of other domains.
func (s *source) hints() (hints []depend.Need) {
	_, known := s.key.values()
	if known && s.attached || len(s.domains) == 0 || s.confinedByKey() {
		return nil
	}
	for name := range s.decidedBy(known) {
		hints = append(hints, depend.Need{Role: depend.Decides, Table: s.Name, Column: name})
	}
	return hints
}

// rowsThatMatter returns the domains that hold every row which can decide what is returned.
func (s *source) rowsThatMatter(keysKnown bool) (domains [][]depend.Rows) {
	add := func(column string, rows []depend.Rows) {
		rows = append(rows, depend.NewUnknown(s.Name, column))
		// A row that leaves is noticed by its key if it was returned. If not, it matters
		// only where it was counted, skipped, or joined in place of NULLs.
		if !keysKnown || s.block.Offset || s.Left {
			rows = append(rows, depend.OldUnknown(s.Name, column))
		}
		domains = append(domains, rows)
	}
	for _, name := range s.domainColumns() {
		add(name, depend.Among(s.Name, name, s.domains[name]))
	}
	if len(domains) == 0 {
		domains = [][]depend.Rows{{depend.InTable(s.Name)}}
	}
	if s.paged && keysKnown {
		if last, full := s.key.lastOf(s.block.Limit); full {
			add(s.schema.Primary, depend.UpTo(s.Name, s.schema.Primary, last, s.block.Descending))
		}
	}
	return domains
}

// textsOf returns the texts of the values that a condition compares a column with, without NULLs. It reports false
// if they cannot be compared outside the database.
func textsOf(c column, values []sqlscan.Value) (texts []string, ok bool) {
	for _, v := range values {
		text, kind := colkey.InColumn(v.Arg, c.class() == dbschema.Integer)
		if v.Origin != sqlscan.Given || kind == colkey.Other {
			return nil, false
		}
		if kind != colkey.Null {
			texts = append(texts, text)
		}
	}
	return texts, true
}
