package sqlscan

import "slices"

type tokens []token

// at returns token i, or a token that matches nothing.
func (ts tokens) at(i int) token {
	if i < 0 || i >= len(ts) {
		return token{kind: other}
	}
	return ts[i]
}

// find returns the first of these words at the depth of the first token, or len(ts).
func (ts tokens) find(words ...string) int {
	for i, t := range ts {
		if t.depth == ts[0].depth && t.is(words...) && !ts.at(i-1).is(".") {
			return i
		}
	}
	return len(ts)
}

func (ts tokens) has(words ...string) bool { return ts.find(words...) < len(ts) }

func (ts tokens) split(separator string) (parts []tokens) {
	for len(ts) > 0 {
		i := ts.find(separator)
		if i > 0 {
			parts = append(parts, ts[:i])
		}
		ts = ts[min(i+1, len(ts)):]
	}
	return parts
}

// cut removes the given words from the start, if they are all there.
func (ts tokens) cut(words ...string) (tokens, bool) {
	for i, w := range words {
		if !ts.at(i).is(w) {
			return ts, false
		}
	}
	return ts[len(words):], true
}

// group cuts a leading parenthesis into its inside and what follows.
func (ts tokens) group() (inside, rest tokens, ok bool) {
	if end := ts.closing(); end > 0 {
		return ts[1:end], ts[end+1:], true
	}
	return nil, ts, false
}

func (ts tokens) closing() int {
	if !ts.at(0).is("(") {
		return -1
	}
	return slices.IndexFunc(ts, func(t token) bool { return t.depth == ts[0].depth && t.is(")") })
}

// path cuts a leading name such as schema.table, and returns its last part.
func (ts tokens) path() (name string, rest tokens, ok bool) {
	i := 0
	for ts.at(i).isName() && ts.at(i+1).is(".") {
		i += 2
	}
	if !ts.at(i).isName() {
		return "", ts, false
	}
	return ts[i].name(), ts[i+1:], true
}

// nameList reads "a, b, c".
func (ts tokens) nameList() (names []string, ok bool) {
	for _, part := range ts.split(",") {
		name, rest, ok := part.path()
		if !ok || len(rest) > 0 {
			return nil, false
		}
		names = append(names, name)
	}
	return names, true
}

func (ts tokens) names() (names []string) {
	for _, t := range ts {
		if t.isName() || t.kind == text { // SQLite takes a string where it wants a name
			names = append(names, t.name())
		}
	}
	return names
}
