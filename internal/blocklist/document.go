package blocklist

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	maxPathLength = 512 // bounds the depth too
	maxMembers    = 1000
	// gitHubMember marks GitHub's document, in which each service has an array under its own name.
	gitHubMember = "verifiable_password_authentication"
)

var (
	startsJSON = regexp.MustCompile(`^(\{\s*"|\[\s*["{\[])`)

	errUnnamed    = errors.New(`its name does not say that it is an entry, as "ip", "cidr" or "prefixes" would`)
	errNotInArray = errors.New("entries must be the items of an array, and not the members of an object")
)

// isDocument reports whether a list that starts with head is one JSON document, and not JSON lines
// or other text.
func isDocument(head string) bool {
	head = strings.TrimFunc(head, isBlank)
	if !startsJSON.MatchString(head) {
		return false
	}
	if end := strings.IndexAny(head, "\r\n"); end >= 0 {
		return head[0] == '[' || !json.Valid([]byte(head[:end]))
	}
	members, err := membersOf(head)
	return err != nil || slices.ContainsFunc(members, member.holdsArray)
}

// document reads the entries of one JSON document. They are the items of its arrays: strings, or
// objects that are read as rows.
//
// A document may hold other addresses too, such as its publisher's, or addresses to allow. So a
// name must say that an address is an entry, and all entries must be in one place. The document is
// read token by token, since a tree of its values could take many times its size in memory.
type document struct {
	text    []byte
	decoder *json.Decoder
	found   *collector
	roles   map[string]role // a cache of roleOf

	last     place // where the last entry was
	isGitHub bool  // the document has gitHubMember, so its entries may be in any arrays

	// lineEnds is the number of line ends in text[:counted], which gives errors their line numbers.
	lineEnds int
	counted  int
}

func readDocument(source *lines, found *collector) error {
	text, err := source.all()
	if err != nil {
		return err
	}
	text = bytes.TrimRightFunc(text, isBlank)
	d := document{text: text, decoder: json.NewDecoder(bytes.NewReader(text)), found: found, roles: map[string]role{}}
	d.decoder.UseNumber()
	var syntax *json.SyntaxError
	err = json.Unmarshal(text, new(struct{})) // only to check the syntax
	if errors.As(err, &syntax) {
		return d.refuseSyntax(syntax)
	}
	if err := d.readItem(place{}); err != nil {
		return err
	}
	if found.isEmpty() {
		return errors.New("the list is a JSON document, and none of its arrays holds an address")
	}
	return nil
}

// refuseSyntax returns the error for a document that is not valid JSON. It quotes only the text
// just before the fault, since the document may be one long line.
func (d *document) refuseSyntax(fault *json.SyntaxError) error {
	before := bytes.TrimSpace(d.text[:fault.Offset])
	start := max(bytes.LastIndexByte(before, '\n')+1, len(before)-80)
	number := bytes.Count(d.text[:fault.Offset-1], []byte("\n")) + 1
	line := Line{Number: number, Text: string(before[start:])}
	return line.refuse(fmt.Errorf("%w: %w", errNotAlone, fault))
}

// next returns the next token, and a Line with the token's text and line number. The text of null is empty.
func (d *document) next() (json.Token, Line) {
	token, _ := d.decoder.Token() // the syntax has been checked
	offset := int(d.decoder.InputOffset())
	d.lineEnds += bytes.Count(d.text[d.counted:offset], []byte("\n"))
	d.counted = offset
	line := Line{Number: d.lineEnds + 1}
	if text, isString := token.(string); isString {
		line.Text = strings.TrimSpace(text)
	} else if token != nil {
		line.Text = fmt.Sprint(token)
	}
	return token, line
}

// readItem reads an item of an array, or the document's top value.
func (d *document) readItem(at place) error {
	token, line := d.next()
	if opening, isNested := token.(json.Delim); isNested {
		return d.readNested(opening, at, line)
	}
	switch {
	case line.Text == "" || !at.isInList() && !likeAddress(line.Text):
		return nil
	case !at.isInList() && !at.isExempt() && !d.isGitHub:
		return at.refuse(line, errUnnamed)
	}
	span, err := parseSpan(line.Text)
	if err != nil {
		return at.refuse(line, err)
	}
	return d.add(entry{span: span}, at, line)
}

// readNested reads an array or an object, up to and including its closing bracket.
func (d *document) readNested(opening json.Delim, at place, line Line) error {
	if len(at.path) > maxPathLength {
		return at.refuse(line, errors.New("it is nested too deeply"))
	}
	defer d.next()
	if opening == '{' {
		return d.readObject(at)
	}
	item := at.item()
	for d.decoder.More() {
		if err := d.readItem(item); err != nil {
			return err
		}
	}
	return nil
}

// readObject reads an object's members. It collects the entries that are nested in them, and the
// object's own entry if it has an address.
func (d *document) readObject(at place) error {
	var members []member // those whose values are not arrays or objects
	var address Line     // the first value that is an address, or is named as one
	before := len(d.found.Networks)
	for d.decoder.More() {
		_, name := d.next()
		token, value := d.next()
		if likeAddress(name.Text) || len(members) == maxMembers {
			return at.refuse(name, errNotInArray)
		}
		if opening, isNested := token.(json.Delim); isNested {
			if err := d.readNested(opening, at.member(name.Text), value); err != nil {
				return err
			}
			continue
		}
		m := member{name: name.Text, value: value.Text, role: d.roleOf(name.Text)}
		members = append(members, m)
		d.isGitHub = d.isGitHub || m.name == gitHubMember
		if address.Text == "" && (m.role&addressRole != 0 || likeAddress(m.value)) {
			address = value
		}
	}
	if address.Text != "" {
		if err := d.readRow(objectRow(members), at, address); err != nil {
			return err
		}
	}
	if len(d.found.Networks) == before {
		return nil
	}
	return d.checkMeaning(members, at)
}

// readRow collects the entry of an object that has an address among its own members. The object
// must be an item of an array, and the member's name must say that it is the address.
func (d *document) readRow(r row, at place, line Line) error {
	column := r.entryColumn()
	isNamed := column >= 0 && r.is(column, addressRole|startRole)
	switch {
	case !at.isItem() && !isNamed: // the address only describes the list, as its publisher's does
		return nil
	case !at.isItem():
		return at.refuse(line, errors.New("it is in no array, so it may be an entry or describe the list"))
	case !isNamed && column >= 0:
		return at.refuse(line, errUnnamed)
	}
	e, err := r.entry()
	if err != nil {
		return at.refuse(line, err)
	}
	return d.add(e, at, line)
}

// checkMeaning refuses an object that holds entries, if one of its members says that they are no bans.
func (d *document) checkMeaning(members []member, at place) error {
	for _, m := range members {
		var cause error
		switch {
		case m.exempts():
			cause = errAllows
		case m.name == "error" && m.value != "" && m.value != "false":
			cause = errServer
		default:
			continue
		}
		return at.refuse(Line{d.lineEnds + 1, m.name + ": " + m.value}, cause)
	}
	return nil
}

// add collects an entry, unless its place says that it is no ban, or differs from the place of the
// earlier entries.
func (d *document) add(e entry, at place, line Line) error {
	switch {
	case at != d.last && at.isExempt():
		return at.refuse(line, errAllows)
	case !d.found.isEmpty() && at.pattern != d.last.pattern && !d.isGitHub:
		cause := fmt.Errorf("the entries before it are in %.80s, and only one of the two may be meant to be banned",
			d.last.path)
		return at.refuse(line, cause)
	}
	d.last = at
	return d.found.add(e, line)
}

// roleOf is the function roleOf with a bounded cache, since a document repeats the same few names.
func (d *document) roleOf(name string) role {
	if r, ok := d.roles[name]; ok {
		return r
	}
	r := roleOf(name)
	if len(d.roles) < maxMembers {
		d.roles[name] = r
	}
	return r
}
