package dbschema

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// addRoutine adds a row of engine.programs whose kind is "routine". See addProgram for the fields.
func (b builder) addRoutine(row []string) {
	flags := strings.Fields(row[3])
	r := &routine{
		schema: row[1], name: row[2], shape: row[5],
		readOnly:  slices.Contains(flags, "readonly"),
		takesRow:  slices.Contains(flags, "row"),
		isTrigger: slices.Contains(flags, "trigger"),
	}
	if !slices.Contains(flags, "unreadable") && row[4] != "" {
		body := sqlscan.ReadBody(row[4], b.Dialect, sqlscan.Row{})
		r.body = &body
	}
	if b.Dialect == sqlscan.Postgres { // MySQL shows the text only to some roles
		r.shape = digest([]string{row[4], row[5]})
	}
	name := strings.ToLower(r.name)
	b.routines[name] = append(b.routines[name], r)
}

// addProgram adds a row of engine.programs, unless it is a routine's. The fields are:
//
//	0     the kind: trigger, rule, default, view, child, routine, operator or event
//	1, 2  the schema and the name of the table that it belongs to, or of the routine or the operator itself
//	3     flags, separated by spaces
//	4     the body; for a child, its name
//	5     a further fact: a trigger's arguments, a child's schema, the function of an operator or an event,
//	      or part of the shape of a view or a routine
func (b builder) addProgram(row []string) {
	kind, text, further := row[0], row[4], row[5]
	switch kind {
	case "operator":
		b.operators = append(b.operators, operator{row[2], strings.ToLower(further)})
	case "event":
		b.eventTriggers = append(b.eventTriggers, strings.ToLower(further))
	}
	t := b.byName[[2]string(row[1:])]
	if t == nil && b.Dialect == sqlscan.SQLite { // a trigger may spell its table's name in another case
		t = b.Find(sqlscan.Table{Name: strings.ToLower(row[2])})
	}
	if t == nil || kind == "routine" || kind == "operator" {
		return
	}
	switch kind {
	case "child":
		if child := b.byName[[2]string{further, text}]; child != nil {
			t.children = append(t.children, child)
			child.parents = append(child.parents, t)
			t.shape = append(t.shape, further+"."+text)
		}
	case "view":
		if text != "" {
			body := sqlscan.ReadBody(strings.TrimPrefix(text, "CREATE "), b.Dialect, sqlscan.Row{})
			t.definition = &body
		}
		t.shape = append(t.shape, further)
		t.facts = append(t.facts, text)
	default:
		b.addTrigger(t, kind, strings.Fields(row[3]), text, further)
	}
}

var sqliteRedirects = regexp.MustCompile(`(?i)\b(instead|ignore)\b`)

// addTrigger adds a trigger, a rule or a default to t. If flags names no event, every write fires it.
func (b builder) addTrigger(t *Table, kind string, flags []string, text, arguments string) {
	if b.Dialect == sqlscan.SQLite {
		t.Redirects = t.Redirects || sqliteRedirects.MatchString(text)
		var event string
		event, text = sqlscan.SplitTrigger(text)
		flags = []string{"before", event} // even an AFTER trigger can assign to its row, with an UPDATE
	}
	fired := sqlscan.Row{Table: strings.ToLower(t.Name), Key: t.Primary}
	g := trigger{
		inserts: slices.Contains(flags, "insert"),
		updates: slices.Contains(flags, "update"),
		deletes: slices.Contains(flags, "delete"),
		before:  slices.Contains(flags, "before"),
		body:    sqlscan.ReadBody(text, b.Dialect, fired),
	}
	if !g.inserts && !g.updates && !g.deletes {
		g.inserts, g.updates, g.deletes = true, true, true
	}
	g.body.Anything = g.body.Anything || text == ""
	if kind == "rule" {
		for name := range g.body.Names() {
			g.body.Changes = append(g.body.Changes, sqlscan.AnyChange(name))
		}
	}
	if kind == "trigger" && b.Dialect == sqlscan.Postgres {
		g.body.Assigns = append(b.assignedByFunction(g.body), strings.Fields(strings.ToLower(arguments))...)
	}
	t.triggers = append(t.triggers, g)
	if kind != "default" {
		t.Opaque = cmp.Or(t.Opaque, "it has a trigger or a rule")
		t.Redirects = t.Redirects || kind == "rule" || slices.Contains(flags, "redirects")
	}
}

// chainTriggers makes the table's update triggers fire on the events of any trigger that updates its own row, since
// that UPDATE sets them off.
func (t *Table) chainTriggers() {
	for _, first := range t.triggers {
		for i := range t.triggers {
			if next := &t.triggers[i]; first.body.UpdatesOwnRow && next.updates {
				next.inserts = next.inserts || first.inserts
				next.deletes = next.deletes || first.deletes
			}
		}
	}
}

// assignedByFunction returns the columns that the function of a trigger on PostgreSQL assigns. A built-in function
// takes its columns as the trigger's arguments, which the caller adds.
func (b builder) assignedByFunction(call sqlscan.Body) (columns []string) {
	for name := range call.Names() {
		for _, r := range b.routines[name] {
			if r.body == nil {
				return []string{"*"}
			}
			columns = append(columns, r.body.Assigns...)
		}
	}
	return columns
}
