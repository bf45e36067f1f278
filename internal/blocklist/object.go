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
	isNested    bool // the value is the text of an array or an object
}

// holdsArray reports whether a member is or contains an array of addresses. An empty array counts
// only if the member has a list's name.
func (m member) holdsArray() bool {
	_, array, _ := strings.Cut(m.value, "[")
	isEmptyList := strings.HasPrefix(strings.TrimSpace(array), "]") && isListName(m.name)
	return m.isNested && (isEmptyList || holdsAddress.MatchString(array))
}

// holdsList reports whether a member holds an array of addresses, and has a list's name.
func (m member) holdsList() bool { return m.holdsArray() && isListName(m.name) }

// objectRow makes a row of an object, with its names for a header. It sorts the members into the order of the cells.
func objectRow(members []member) row {
	// A range's start comes before its end, and an address before its mask.
	slices.SortFunc(members, func(a, b member) int {
		return cmp.Or(cmp.Compare(a.role, b.role), cmp.Compare(a.name, b.name))
	})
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
		isNested := raw[0] == '[' || raw[0] == '{'
		m := member{name: name, value: strings.TrimSpace(value), role: roleOf(name), isNested: isNested}
		members = append(members, m)
	}
	return members, nil
}

// objectEntry reads a line that is one JSON object. An object that only describes the list gives
// the zero entry.
func objectEntry(line string) (entry, error) {
	members, err := membersOf(line)
	switch {
	case err != nil || slices.Contains(members, member{name: "type", value: "metadata"}):
		return entry{}, err
	case slices.ContainsFunc(members, func(m member) bool { return m.name == "error" }):
		return entry{}, errServer // a server's error may quote the address of whoever asked
	}
	r := objectRow(members)
	if saysAllow(r.cells) {
		return entry{}, errAllows
	}
	e, err := r.entry()
	switch {
	case errors.Is(err, errNoAddress):
		return e, fmt.Errorf("%w: JSON must be one entry on each line, or one document and nothing else", err)
	case err != nil || r.is(e.column, addressRole|startRole):
		return e, err
	case exemptName.MatchString(strings.ToLower(members[e.column].name)):
		return e, errAllows
	case slices.ContainsFunc(members, member.holdsList): // the address beside that list only describes it
		return e, errNotAlone
	}
	return e, nil
}
