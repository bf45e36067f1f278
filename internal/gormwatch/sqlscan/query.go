package sqlscan

import (
	"errors"
	"slices"
	"strings"
)

// Query is a SELECT of which every token is accounted for.
type Query struct {
	// Blocks has the outermost first, unless it is Imprecise.
	Blocks []*Block
	// Imprecise names a construct under which only the tables can be told, and not their rows. It may be "".
	Imprecise string

	// Functions is all that it calls, and Unknown those that are not known to be built in.
	Functions, Unknown []string
	// Operators is those made of punctuation, to which PostgreSQL lets a program add.
	Operators []string

	Locks           bool // it has a locking clause
	ReadsClock      bool // or chance
	ReadsSession    bool // a variable, a sequence, or the like
	HasDoubleQuotes bool
	// ClockTexts counts the texts and arguments that would be read as the clock where a date is wanted.
	ClockTexts int
	// MayBecomeDates is the names whose values the database may turn into dates.
	MayBecomeDates []string
}

// Block is one SELECT: a whole query, a subquery, or one side of a UNION.
type Block struct {
	Outer   *Block // the one that it is nested in, if any
	Sources []Source
	Outputs []Output
	Where   Filter
	// Order is the names in all its other clauses, such as GROUP BY, HAVING and ORDER BY.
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

	// Rows is the subquery or the common table expression that it stands for, if any.
	Rows *Block
	// Columns is the names that an alias gives its columns.
	Columns []string
	// Unnamed is true if the database chooses those names, as for a function or VALUES.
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
	// Name is its alias if it has one, and else its last word.
	Name string
	// Plain is true if it is Refs[0] itself, which is a column or a star.
	Plain bool

	unnamed string // its SQL in lower case, if it is computed and has no alias
}

// MayBeCalled reports whether another clause may mean this item by a name.
// A database names an item that has no alias after some part of its SQL.
func (o Output) MayBeCalled(name string) bool {
	return name == o.Name || strings.Contains(o.unnamed, name)
}

// IsCalled is MayBeCalled for a name that must be known. The item's own names do not vouch for themselves.
func (o Output) IsCalled(name Ref) bool {
	return o.MayBeCalled(name.Name) && !slices.Contains(o.Refs, name)
}

// ErrNotASelect is for SQL that writes, or is several statements.
var ErrNotASelect = errors.New("it is not one SELECT")

// Select parses a query that is to run with args. Its error says what it does not
// understand, in words for the query's author.
func Select(sql string, args []any, dialect Dialect) (*Query, error) {
	l := &lexer{sql: sql, dialect: dialect}
	statements := l.all().split(";")
	switch {
	case len(statements) != 1 || !statements[0].startsQuery() && !statements[0][0].is("(") || len(statements[0].allTargets()) > 0:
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

// Tables returns those that its FROM clauses name, less the common table expressions.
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

// NamesBehind returns those that an alias may be made of, in any block.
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
