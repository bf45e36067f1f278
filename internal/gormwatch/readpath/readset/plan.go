package readset

import (
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// plan is what the text of one SELECT says of the tables that it reads.
type plan struct {
	sources []*source
	limited bool // some block has a limit or an offset
}

// newPlan analyses a query's blocks, of which the first is the outermost. Schemas must have each of their tables.
func newPlan(blocks []*sqlscan.Block, schemas map[sqlscan.Table]*dbschema.Table) *plan {
	p := &plan{}
	for _, b := range blocks {
		for _, s := range b.Sources {
			if s.Name != "" { // a subquery is a block of its own
				p.sources = append(p.sources, &source{
					Source: s, block: b, schema: schemas[s.Table],
					read: map[string]bool{}, deciding: map[string]bool{},
					domains: map[string][]string{}, origins: map[string]column{},
				})
			}
		}
	}
	for _, b := range blocks {
		p.noteColumns(b)
		p.limited = p.limited || b.Limit > 0 || b.Offset
	}
	for more := true; more; { // a new domain may confine further columns that equal its own
		more = p.addDomains(blocks)
	}
	if blocks[0].Direct {
		p.findKeys(blocks[0])
	}
	return p
}

func (p *plan) sourcesOf(b *sqlscan.Block) []*source {
	return slices.DeleteFunc(slices.Clone(p.sources), func(s *source) bool { return s.block != b })
}

// joinedBy returns the source of an item of a block's FROM clause, or nil for a subquery.
func (p *plan) joinedBy(b *sqlscan.Block, item sqlscan.Source) *source {
	isItem := func(s *source) bool { return s.block == b && s.Alias == item.Alias && s.Table == item.Table }
	if i := slices.IndexFunc(p.sources, isItem); i >= 0 {
		return p.sources[i]
	}
	return nil
}

// candidates returns every column that a name in a block may stand for.
func (p *plan) candidates(b *sqlscan.Block, ref sqlscan.Ref) (found []column) {
	for in := b; in != nil; in = in.Outer {
		for _, s := range p.sourcesOf(in) {
			switch named := ref.Qualifier == "" || ref.Qualifier == s.Alias; {
			case named && (s.has(ref.Name) || ref.Name == allColumns):
				found = append(found, column{s, ref.Name})
			case ref.Qualifier == s.Alias,
				ref.Qualifier == "" && (ref.Name == s.Alias || slices.Contains(systemColumns, ref.Name)):
				found = append(found, column{s, allColumns}) // a whole row, or something that the row computes
			}
		}
		// A bare *, or a column of the block's own tables, cannot mean a column of an outer block.
		isBareStar := ref.Name == allColumns && ref.Qualifier == ""
		if in == b && (isBareStar || slices.ContainsFunc(found, func(c column) bool { return c.name == ref.Name })) {
			break
		}
	}
	return found
}

// certain returns the one column that a name is sure to stand for. It reports false if there is none, or if that
// column's values cannot be compared outside the database.
func (p *plan) certain(b *sqlscan.Block, ref sqlscan.Ref) (c column, ok bool) {
	found := p.candidates(b, ref)
	if len(found) != 1 || found[0].class() == dbschema.Incomparable {
		return c, false
	}
	// A name that no table of its own block has may belong to a subquery in the FROM clause of a block in between.
	c = found[0]
	hasQualifier := func(s sqlscan.Source) bool { return s.Alias == ref.Qualifier }
	for ; b != c.source.block; b = b.Outer {
		if ref.Qualifier == "" || slices.ContainsFunc(b.Sources, hasQualifier) {
			return c, false
		}
	}
	return c, true
}

// noteColumns marks the columns that a block reads, and those among them that decide which rows it returns.
func (p *plan) noteColumns(b *sqlscan.Block) {
	for _, out := range b.Outputs {
		for _, ref := range out.Refs {
			p.note(b, ref, !b.Direct, nil)
		}
	}
	p.noteDeciding(b, slices.Concat(b.Where.Refs, b.Order), nil)
	for _, item := range b.Sources {
		p.noteDeciding(b, item.On.Refs, p.joinedBy(b, item))
	}
}

// noteDeciding marks the columns that a clause names as deciding. A name may also be an alias from a select list,
// so the columns behind such an alias are marked too. On is the source whose ON clause this is, or nil for any
// other clause.
func (p *plan) noteDeciding(b *sqlscan.Block, refs []sqlscan.Ref, on *source) {
	for _, ref := range refs {
		p.note(b, ref, true, on)
		for in := b; in != nil && ref.Qualifier == ""; in = in.Outer {
			for _, out := range in.Outputs {
				for i := 0; out.MayBeCalled(ref.Name) && i < len(out.Refs); i++ {
					p.note(in, out.Refs[i], true, on)
				}
			}
		}
	}
}

// note marks every column that ref may stand for as read, and as deciding if decides is true. On is as in
// noteDeciding.
func (p *plan) note(b *sqlscan.Block, ref sqlscan.Ref, decides bool, on *source) {
	for _, c := range p.candidates(b, ref) {
		c.source.use(c.name, decides)
		if decides && c.source != on {
			c.source.usedBy = append(c.source.usedBy, on)
		}
	}
}

// addDomains confines columns to the values that = and IN give them, or to the domain of a column that they must
// equal. It reports whether it has added a domain.
func (p *plan) addDomains(blocks []*sqlscan.Block) (more bool) {
	for _, b := range blocks {
		for _, e := range b.Where.Equalities {
			added := p.addDomain(b, e, nil)
			more = more || added
		}
		for i, item := range b.Sources {
			var only *sqlscan.Source // a LEFT JOIN's condition drops no row of another source
			if item.Left {
				only = &b.Sources[i]
			}
			for _, e := range item.On.Equalities {
				added := p.addDomain(b, e, only)
				more = more || added
			}
		}
	}
	return more
}

// addDomain confines the column of one equality, and reports whether that gave it a domain. If only is not nil, the
// column must belong to that source.
func (p *plan) addDomain(b *sqlscan.Block, e sqlscan.Equality, only *sqlscan.Source) bool {
	c, ok := p.certain(b, e.Column)
	if !ok || c.source.block != b || only != nil && c.source != p.joinedBy(b, *only) {
		return false
	}
	if _, confined := c.source.domains[c.name]; confined {
		return false
	}
	var values []string
	origin := c
	if e.Values != nil {
		values, ok = textsOf(c, e.Values)
	} else if other, isColumn := p.certain(b, e.Other); isColumn && other.class() == c.class() {
		values, ok = other.source.domains[other.name]
		origin = other.source.origins[other.name]
	} else {
		ok = false
	}
	if ok {
		c.source.domains[c.name] = values
		c.source.origins[c.name] = origin
	}
	return ok
}

// findKeys chooses the columns of the result that tell which rows it holds. A source
// that is confined by its primary key needs none, since the SQL names its rows.
func (p *plan) findKeys(b *sqlscan.Block) {
	for _, s := range slices.Backward(p.sourcesOf(b)) { // a source is used only by later ones
		if s.schema.Primary == "" || s.confinedByKey() {
			continue
		}
		if pointer, ok := p.pointerTo(s); ok {
			s.key = p.inResult(b, pointer)
		}
		s.attached = s.key != nil
		if !s.attached {
			s.key = p.inResult(b, column{s, s.schema.Primary})
		}
		if s.key != nil {
			s.key.optional = s.Left
			s.paged = p.isPaged(s)
		}
	}
}

// isPaged reports whether the query is a later page of a list that is sorted by the integer primary key of s: it
// has an offset, or a condition on that key.
func (p *plan) isPaged(s *source) bool {
	b, key := s.block, column{s, s.schema.Primary}
	isKey := func(ref sqlscan.Ref) bool { c, ok := p.certain(b, ref); return ok && c == key }
	shadowsKey := func(out sqlscan.Output) bool {
		return b.SortedBy.Qualifier == "" && out.MayBeCalled(b.SortedBy.Name) && (!out.Plain || !isKey(out.Refs[0]))
	}
	if s.Left || key.class() != dbschema.Integer {
		return false
	}
	sortedByKey := isKey(b.SortedBy) && !slices.ContainsFunc(b.Outputs, shadowsKey)
	return sortedByKey && (b.Offset || slices.ContainsFunc(b.Where.Refs, isKey))
}

// pointerTo returns the column of another source that s is left-joined to by its primary key, as posts.user_id is
// for users. It reports false unless s only adds columns to the result; see source.attached.
func (p *plan) pointerTo(s *source) (pointer column, ok bool) {
	if !s.Left || slices.ContainsFunc(s.usedBy, func(by *source) bool { return by == nil || !by.attached }) {
		return pointer, false
	}
	for _, e := range s.On.Equalities {
		key, _ := p.certain(s.block, e.Column)
		if key != (column{s, s.schema.Primary}) || e.Values != nil {
			continue
		}
		pointer, ok = p.certain(s.block, e.Other)
		if ok && pointer.source != s && pointer.class() == key.class() {
			return pointer, true
		}
	}
	return pointer, false
}

// inResult returns the column of the result that is a copy of c, or nil.
func (p *plan) inResult(b *sqlscan.Block, c column) *resultColumn {
	for _, out := range b.Outputs {
		if !out.Plain {
			continue
		}
		ref := out.Refs[0]
		if ref.Name == allColumns && (ref.Qualifier == "" || ref.Qualifier == c.source.Alias) {
			return &resultColumn{name: c.name}
		}
		if found, ok := p.certain(b, ref); ok && found == c {
			return &resultColumn{name: out.Name}
		}
	}
	return nil
}

// keys returns the columns of the result whose values are wanted.
func (p *plan) keys() (keys []*resultColumn) {
	for _, s := range p.sources {
		if s.key != nil {
			keys = append(keys, s.key)
		}
	}
	return keys
}
