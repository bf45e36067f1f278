package blocklist

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

var (
	errServer   = errors.New("it is a server's error, and no list")
	errNotAlone = errors.New("JSON must be one whole object on each line, or one whole document and nothing else")
)

// member is a name and a value of a JSON object.
type member struct {
	name, value string
	role        role
}

// holdsArray reports whether a member is an array with an address in it, or has such an array.
func (m member) holdsArray() bool {
	isNested := strings.HasPrefix(m.value, "[") || strings.HasPrefix(m.value, "{")
	_, array, _ := strings.Cut(m.value, "[")
	return isNested && holdsAddress.MatchString(array)
}

// objectRow makes a row of an object, with its names for a header.
func objectRow(members []member) row {
	// A range's start comes before its end, and an address before its mask.
	slices.SortFunc(members, func(a, b member) int { return cmp.Or(cmp.Compare(a.role, b.role), cmp.Compare(a.name, b.name)) })
	r := row{allNamed: true}
	for _, m := range members {
		r.cells = append(r.cells, m.value)
		r.roles = append(r.roles, m.role)
	}
	return r
}

func isObject(line string) bool {
	return strings.HasPrefix(line, `{"`) || strings.HasPrefix(line, "{ ") || line == "{"
}

// membersOf reads a line that is one JSON object.
func membersOf(line string) (members []member, err error) {
	var object map[string]json.RawMessage
	if err := json.Unmarshal([]byte(line), &object); err != nil {
		return nil, fmt.Errorf("%w: %w", errNotAlone, err)
	}
	for name, raw := range object {
		var value string
		if json.Unmarshal(raw, &value) != nil {
			value = string(raw) // a number, or something that is no entry
		}
		members = append(members, member{name, strings.TrimSpace(value), roleOf(name)})
	}
	return members, nil
}

// objectEntry reads one of a list's JSON lines. One that only describes the list gives the zero entry.
func objectEntry(line string) (entry, error) {
	members, err := membersOf(line)
	switch {
	case err != nil || slices.Contains(members, member{name: "type", value: "metadata"}):
		return entry{}, err
	case slices.ContainsFunc(members, func(m member) bool { return m.name == "error" }):
		return entry{}, errServer // it may name the caller's own address
	}
	r := objectRow(members)
	e, err := r.entry()
	holdsList := slices.ContainsFunc(members, func(m member) bool { return m.holdsArray() && isListName(m.name) })
	switch {
	case errors.Is(err, errNoAddress):
		return e, fmt.Errorf("%w: JSON must be one entry on each line, or one document and nothing else", err)
	case holdsList && !r.is(e.column, addressRole|startRole): // the address beside that list only describes it
		return e, errNotAlone
	}
	return e, err
}
