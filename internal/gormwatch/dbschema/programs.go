package dbschema

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// addRoutine takes a row as addProgram does.
func (b builder) addRoutine(row []string) {
	flags := strings.Fields(row[3])
	r := &routine{
		schema: row[1], name: row[2], shape: row[5],
		readOnly: slices.Contains(flags, "readonly"), takesRow: slices.Contains(flags, "row"), isTrigger: slices.Contains(flags, "trigger"),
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

// addProgram takes a kind, the schema and name of its owner, flags, a body, and a further fact.
func (b builder) addProgram(row []string) {
	kind, text, further := row[0], row[4], row[5]
	switch kind {
	case "operator":
		b.operators = append(b.operators, operator{row[2], strings.ToLower(further)})
	case "event":
		b.eventTriggers = append(b.eventTriggers, strings.ToLower(further))
	}
	t := b.byName[[2]string(row[1:])]
	if t == nil && b.Dialect == sqlscan.SQLite { // a trigger may name it in another case
		t = b.Find(sqlscan.Table{Name: strings.ToLower(row[2])})
	}
	if t == nil || kind == "routine" || kind == "operator" {
		return
	}
	switch kind {
	case "child":
		if child := b.byName[[2]string{further, text}]; child != nil {
			t.children, child.parents = append(t.children, child), append(child.parents, t)
			t.shape = append(t.shape, further+"."+text)
		}
	case "view":
		if text != "" {
			body := sqlscan.ReadBody(strings.TrimPrefix(text, "CREATE "), b.Dialect, sqlscan.Row{})
			t.definition = &body
		}
		t.shape, t.facts = append(t.shape, further), append(t.facts, text)
	default:
		b.addTrigger(t, kind, strings.Fields(row[3]), text, further)
	}
}

var sqliteRedirects = regexp.MustCompile(`(?i)\b(instead|ignore)\b`)

func (b builder) addTrigger(t *Table, kind string, flags []string, text, arguments string) {
	if b.Dialect == sqlscan.SQLite {
		t.Redirects = t.Redirects || sqliteRedirects.MatchString(text)
		var event string
		event, text = sqlscan.SplitTrigger(text)
		flags = []string{"before", event} // whenever it runs, it assigns to its row by an update
	}
	g := trigger{
		inserts: slices.Contains(flags, "insert"), updates: slices.Contains(flags, "update"), deletes: slices.Contains(flags, "delete"),
		before: slices.Contains(flags, "before"), body: sqlscan.ReadBody(text, b.Dialect, sqlscan.Row{Table: strings.ToLower(t.Name), Key: t.Primary}),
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

// chainTriggers has those for an update fire with any that updates its own row.
func (t *Table) chainTriggers() {
	for _, first := range t.triggers {
		for i := range t.triggers {
			if next := &t.triggers[i]; first.body.UpdatesOwnRow && next.updates {
				next.inserts, next.deletes = next.inserts || first.inserts, next.deletes || first.deletes
			}
		}
	}
}

// assignedByFunction returns what the function of a trigger on PostgreSQL assigns. One that is built in takes its columns as arguments.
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
