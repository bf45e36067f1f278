package sqlscan

// Key says that a query returns nothing unless a table has a row in which a column equals an argument.
type Key struct {
	Table  Table
	Column string // in lower case
	Arg    int    // the argument's index
}

// place is a stand-in for the argument with this index.
type place int

// Places returns count stand-in arguments, with which to parse a query whose real ones are not known or do not
// matter.
func Places(count int) []any {
	places := make([]any, count)
	for i := range places {
		places[i] = place(i)
	}
	return places
}

// Keys returns each Key that is sure to hold for the query, which must have been parsed with Places.
func (q *Query) Keys() (keys []Key) {
	// An aggregate in a subquery may be over the outer rows, and then gives a row even if none matches.
	if q.Imprecise != "" || len(q.Blocks) != 1 || !q.Blocks[0].Direct || len(q.Blocks[0].Sources) == 0 {
		return nil
	}
	b := q.Blocks[0]
	for _, e := range b.Where.Equalities {
		ofFirst := e.Column.Qualifier == b.Sources[0].Alias || e.Column.Qualifier == "" && len(b.Sources) == 1
		if !ofFirst || len(e.Values) != 1 {
			continue
		}
		if arg, isArg := e.Values[0].Arg.(place); isArg {
			keys = append(keys, Key{Table: b.Sources[0].Table, Column: e.Column.Name, Arg: int(arg)})
		}
	}
	return keys
}
