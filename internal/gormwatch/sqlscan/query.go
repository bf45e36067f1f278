package sqlscan

import (
	"errors"
	"slices"
	"strings"
)

// Query is a SELECT of which every token is accounted for.
type Query struct {
	// Blocks holds every SELECT in the query. The outermost comes first, unless Imprecise is set.
	Blocks []*Block
	// Imprecise names the first construct, such as WITH, that lets a caller tell only which tables the query reads,
	// and not which rows. It is "" if there is none.
	Imprecise string

	// Functions names every function that the query calls, and Unknown those that are not known to be built in.
	Functions, Unknown []string
	// Operators holds "::" for each cast and, on PostgreSQL, each run of operator marks. A program may have defined
	// any of these there.
	Operators []string

	Locks           bool // it has a locking clause
	ReadsClock      bool // it reads the clock, or calls a random function
	ReadsSession    bool // it reads a variable, a sequence, or other state of its connection
	HasDoubleQuotes bool
	// ClockTexts counts the texts and arguments that would be read as the clock where a date is wanted.
	ClockTexts int
	// MayBecomeDates holds the names whose values the database may convert to dates; see dates.go.
	MayBecomeDates []string
}

// Block is one SELECT: a whole query, a subquery, or one side of a UNION.
type Block struct {
	Outer   *Block // the block that this one is nested in, if any
	Sources []Source
	Outputs []Output
	Where   Filter
	// Order holds the names in all the block's other clauses, such as GROUP BY, HAVING and ORDER BY.
	Order []Ref
	// Direct is true if each row of the query's result is made of one row of each
	// source. It is false for a nested block, and with aggregates, DISTINCT or UNION.
	Direct bool
	Offset bool  // some rows may be skipped
	Limit  int64 // 0 if there is none, or it is computed
	// SortedBy is the first term of ORDER BY, if that is a name.
	SortedBy   Ref
	Descending bool
}

// Source is one item of a FROM clause.
type Source struct {
	Table // the zero Table for a subquery or a function
	Alias string
	Left  bool // it is joined by LEFT JOIN
	On    Filter

	// Rows is the subquery or the common table expression that the source stands for, if any.
	Rows *Block
	// Columns holds the column names that an alias gives, as in "AS t (a, b)".
	Columns []string
	// Unnamed is true if the database chooses the column names, as for a function or VALUES.
	Unnamed bool
}

// Filter is a WHERE or an ON clause.
type Filter struct {
	Refs       []Ref
	Equalities []Equality
}

// Output is one item of a select list.
type Output struct {
	Refs []Ref
	// Name is the item's alias if it has one, and otherwise its last word.
	Name string
	// Plain is true if the item is nothing but Refs[0], which is a column or a star.
	Plain bool

	unnamed string // its SQL in lower case, if it is computed and has no alias
}

// MayBeCalled reports whether another clause may mean this item by a name.
// A database names an item that has no alias after some part of its SQL.
func (o Output) MayBeCalled(name string) bool {
	return name == o.Name || strings.Contains(o.unnamed, name)
}

// IsCalled is like MayBeCalled, but is false for a name that the item itself refers to. A caller can so check that
// a name is known, without "SELECT missing" making "missing" look like an alias.
func (o Output) IsCalled(name Ref) bool {
	return o.MayBeCalled(name.Name) && !slices.Contains(o.Refs, name)
}

// ErrNotASelect is for SQL that writes, or is several statements.
var ErrNotASelect = errors.New("it is not one SELECT")

// Select parses a query that is to run with args. Its error says what the parser does not understand, in words for
// the query's author. A Query that comes with an error is incomplete, but may say why: see Locks and ReadsSession.
func Select(sql string, args []any, dialect Dialect) (*Query, error) {
	l := &lexer{sql: sql, dialect: dialect}
	statements := l.all().split(";")
	switch {
	case len(statements) != 1 || !statements[0].isReadOnlyQuery():
		return nil, ErrNotASelect
	case l.named:
		return &Query{ReadsSession: true}, errors.New("it has variables or named placeholders")
	case l.args != len(args) || hasNamed(args):
		return nil, errors.New("its placeholders do not match its arguments")
	case l.unclear:
		return nil, errors.New("its quotes or numbers can be read in two ways")
	case slices.ContainsFunc(statements[0], func(t token) bool { return t.depth > maxNesting }):
		return nil, errTooDeep // before the parser looks ahead through each level
	}
	p := &parser{source: source{sql, args, dialect}, ts: statements[0]}
	p.isCombined = p.ts.has("union", "intersect", "except")
	p.HasDoubleQuotes = strings.Contains(sql, `"`)
	p.query(nil, false)
	if p.at < len(p.ts) {
		p.unexpected()
	}
	if dialect == MySQL || dialect == SQLite && !p.callsDateFunction {
		p.ClockTexts = 0
	}
	return &p.Query, p.err
}

// isReadOnlyQuery reports whether a statement starts like a query, and has no write inside it.
func (ts tokens) isReadOnlyQuery() bool {
	return (ts.startsQuery() || ts[0].is("(")) && len(ts.allTargets()) == 0
}

// Tables returns the tables that the query's FROM clauses name, without the common table expressions.
func (q *Query) Tables() (tables []Table) {
	for _, b := range q.Blocks {
		for _, s := range b.Sources {
			if s.Name != "" && s.Rows == nil {
				tables = append(tables, s.Table)
			}
		}
	}
	return tables
}

// NamesBehind returns the names from which a column with this alias may be computed, in any block.
func (q *Query) NamesBehind(alias string) (names []string) {
	for _, b := range q.Blocks {
		outputs := slices.DeleteFunc(slices.Clone(b.Outputs), func(out Output) bool { return out.Name != alias })
		for _, s := range b.Sources {
			if s.Rows != nil && slices.Contains(s.Columns, alias) {
				outputs = append(outputs, s.Rows.Outputs...)
			}
		}
		for _, out := range outputs {
			for _, ref := range out.Refs {
				names = append(names, ref.Name)
			}
		}
	}
	return names
}
