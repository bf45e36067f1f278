package sqlscan

// Key says that a query returns nothing unless a table has a row in which a column equals an argument.
type Key struct {
	Table  Table
	Column string // in lower case
	Arg    int    // its place
}

// place stands for the argument there.
type place int

// Places returns arguments with which to parse a query whose own are not known, or do not matter.
func Places(count int) []any {
	places := make([]any, count)
	for i := range places {
		places[i] = place(i)
	}
	return places
}

// Keys returns those that are sure to hold for a query that was parsed with Places.
func (q *Query) Keys() (keys []Key) {
	// An aggregate in a subquery may be over the outer rows, and so make a row of none.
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
			keys = append(keys, Key{b.Sources[0].Table, e.Column.Name, int(arg)})
		}
	}
	return keys
}
