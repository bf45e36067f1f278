package querytest

import (
	"fmt"
	"math/rand/v2"
	"strings"

	"gorm.io/gorm"
)

// generator makes random queries and writes. It draws from few values, so that writes often affect the queries.
type generator struct{ *rand.Rand }

func oneOf[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

// table is what the generator knows of a database table.
type table struct {
	name    string
	columns []string // without the primary key
	// links maps each column that is a foreign key to the table that it refers to.
	links map[string]string
}

var tables = map[string]table{
	"brands":  {"brands", []string{"name", "country"}, nil},
	"authors": {"authors", []string{"name"}, nil},
	"tags":    {"tags", []string{"name"}, nil},
	"products": {
		"products",
		[]string{"category", "brand_id", "price", "stock", "name"},
		map[string]string{"brand_id": "brands"},
	},
	"reviews": {
		"reviews",
		[]string{"product_id", "author_id", "rating", "body", "parent_id"},
		map[string]string{"product_id": "products", "author_id": "authors", "parent_id": "reviews"},
	},
	"votes": {"votes", []string{"review_id"}, map[string]string{"review_id": "reviews"}},
}

// mostIDs is the highest id that the generator uses in each table.
var mostIDs = map[string]int64{"brands": 4, "authors": 4, "tags": 4, "products": 12, "reviews": 40, "votes": 20}

func (g generator) table() table {
	return tables[oneOf(g,
		"products", "products", "products", "reviews", "reviews", "reviews", "brands", "authors", "tags", "votes")]
}

// column returns a random column of t, and prefers the first ones.
func (g generator) column(t table) string {
	return t.columns[min(g.IntN(len(t.columns)), g.IntN(len(t.columns)+1))]
}

func (g generator) id(table string) int64 { return 1 + g.Int64N(mostIDs[table]) }

// value returns a random value that a column may have. A number is sometimes returned as text.
func (g generator) value(t table, column string) any {
	var n int64
	switch {
	case column == "category":
		return oneOf(g, "lamps", "Lamps", "LAMPS", "desks", "Desks", "chairs")
	case column == "country":
		return oneOf(g, "de", "fr", "it")
	case column == "name" || column == "body":
		return oneOf(g, "a", "b", "c", "A")
	case column == "id":
		n = g.id(t.name)
	case column == "product_id" && g.IntN(2) == 0:
		n = 7 + g.Int64N(2)
	case t.links[column] != "":
		n = g.id(t.links[column])
	default:
		n = g.Int64N(5)
	}
	return oneOf[any](g, n, n, n, fmt.Sprint(n))
}

// fragment is SQL with its arguments.
type fragment struct {
	sql  string
	args []any
}

// format is fmt.Sprintf, where a part may be a fragment.
func format(layout string, parts ...any) (f fragment) {
	for i, part := range parts {
		if inner, ok := part.(fragment); ok {
			parts[i] = inner.sql
			f.args = append(f.args, inner.args...)
		}
	}
	f.sql = fmt.Sprintf(layout, parts...)
	return f
}

func (g generator) argument(t table, column string) fragment {
	return fragment{"?", []any{g.value(t, column)}}
}

// condition returns a random condition on t, which the query calls alias. AND, OR and NOT nest up to depth levels.
func (g generator) condition(t table, alias string, depth int) fragment {
	column := oneOf(g, g.column(t), g.column(t), g.column(t), g.column(t), "id")
	name, value := alias+"."+column, func() fragment { return g.argument(t, column) }
	switch n := g.IntN(20); {
	case n < 7 || depth == 0 && n >= 13:
		return format("%s = %s", name, value())
	case n < 9:
		return format("%s IN (%s, %s)", name, value(), value())
	case n < 11:
		return format("%s %s %s", name, oneOf(g, "<", ">=", "<>"), value())
	case n < 12:
		return format("%s BETWEEN %s AND %s", name, value(), value())
	case n < 13:
		return format("%s IS %s", name, oneOf(g, "NULL", "NOT NULL"))
	case n < 17:
		return format("%s AND %s", g.condition(t, alias, depth-1), g.condition(t, alias, depth-1))
	case n < 19:
		return format(oneOf(g, "(%s OR %s)", "%s OR %s"),
			g.condition(t, alias, depth-1), g.condition(t, alias, depth-1))
	}
	return format("NOT (%s)", g.condition(t, alias, depth-1))
}

// link returns a table that is related to t, and the condition that joins them as a and b.
func (g generator) link(t table) (other table, on string) {
	for {
		from := g.table()
		column := g.column(from)
		switch to := from.links[column]; {
		case to == "":
		case from.name == t.name && (to != t.name || g.IntN(2) == 0):
			return tables[to], oneOf(g, "a."+column+" = b.id", "b.id = a."+column)
		case to == t.name:
			return from, "b." + column + " = a.id"
		}
	}
}

func (g generator) linkedTable() table {
	return tables[oneOf(g, "products", "products", "reviews", "reviews", "brands", "authors")]
}

// ending returns an ORDER BY that ends in keys, so that it has no ties, and perhaps a LIMIT and an OFFSET.
func (g generator) ending(t table, keys string) string {
	first := oneOf(g, "", "", "a."+g.column(t)+", ", "a."+g.column(t)+" DESC, ", "a.id DESC, ", "a.id DESC, ")
	return "ORDER BY " + first + keys + oneOf(g, "", " LIMIT 2", " LIMIT 3", " LIMIT 2 OFFSET 1", " LIMIT 1 OFFSET 2")
}

func (g generator) outputs(t table) string {
	return oneOf(g, "a.*", "a.*", "a.id, a."+g.column(t), "a."+g.column(t), "a.id AS k, a."+g.column(t)+" AS id")
}

// randomQuery is one query, for a lookup and for a scope.
type randomQuery struct {
	load, scoped Loader
	text         string
}

func (g generator) query() randomQuery {
	if g.IntN(5) == 0 {
		load, text := g.modelQuery()
		return randomQuery{load, load, text}
	}
	f := oneOf(g, g.list, g.list, g.aggregate, g.join, g.join, g.subquery)(g.linkedTable())
	return randomQuery{
		Raw(f.sql, f.args...),
		Finding[[]map[string]any](func(tx *gorm.DB) *gorm.DB { return tx.Raw(f.sql, f.args...) }),
		fmt.Sprint(f),
	}
}

func (g generator) list(t table) fragment {
	if g.IntN(6) == 0 {
		return format("SELECT a.id, a.%s AS chosen FROM %s a WHERE %s ORDER BY %s, a.id LIMIT 2",
			g.column(t), t.name, g.condition(t, "a", 1), oneOf(g, "chosen", "2"))
	}
	return format("SELECT %s FROM %s a WHERE %s %s", g.outputs(t), t.name, g.condition(t, "a", 2), g.ending(t, "a.id"))
}

func (g generator) aggregate(t table) fragment {
	where := g.condition(t, "a", 1)
	switch g.IntN(4) {
	case 0:
		return format("SELECT a.id, count(*) OVER () FROM %s a WHERE %s ORDER BY a.id LIMIT 1", t.name, where)
	case 1:
		return format("SELECT a.product_id, sum(a.rating) FROM reviews a WHERE %s "+
			"GROUP BY a.product_id HAVING count(*) > 1 ORDER BY 1", g.condition(tables["reviews"], "a", 1))
	case 2:
		return format("SELECT a.id FROM %s a WHERE %s UNION SELECT a.id FROM %s a WHERE %s ORDER BY 1",
			t.name, where, t.name, g.condition(t, "a", 0))
	default:
		return format("SELECT %s FROM %s a WHERE %s",
			oneOf(g, "count(*)", "max(a.id)", "count(a."+g.column(t)+")"), t.name, where)
	}
}

func (g generator) join(t table) fragment {
	other, link := g.link(t)
	on, where := format("%s", link), g.condition(t, "a", 1)
	switch g.IntN(7) {
	case 0:
		on = format("%s AND %s", on, g.condition(other, "b", 0))
	case 1:
		on = format("%s AND %s", on, g.condition(t, "a", 0))
	case 2:
		where = format("%s AND %s", where, g.condition(other, "b", 0))
	case 3:
		where = g.condition(other, "b", 0)
	}
	outputs := g.outputs(t) +
		oneOf(g, "", ", b.*", ", b."+g.column(other), ", b.id AS b_id, b."+g.column(other)+" AS b_value")
	keys := "a.id, b.id"
	if strings.Contains(link, "b.id") {
		keys = oneOf(g, "a.id", "a.id", "b."+g.column(other)+", a.id")
		outputs = oneOf(g, outputs, "a.*, b."+g.column(other)+" AS b_value")
	}
	return format("SELECT %s FROM %s a %s %s b ON %s WHERE %s %s",
		outputs, t.name, oneOf(g, "JOIN", "LEFT JOIN", "LEFT JOIN"), other.name, on, where, g.ending(t, keys))
}

func (g generator) subquery(t table) fragment {
	other, link := g.link(t)
	inner := format("FROM %s b WHERE %s", other.name, link)
	switch g.IntN(4) {
	case 0:
		inner = format("%s AND %s", inner, g.condition(other, "b", 0))
	case 1:
		inner = format("%s AND %s", inner, g.condition(t, "a", 0))
	}
	where, ending := g.condition(t, "a", 0), g.ending(t, "a.id")
	switch g.IntN(4) {
	case 0:
		return format("SELECT a.id, (SELECT count(b.%s) %s) FROM %s a WHERE %s %s",
			g.column(other), inner, t.name, where, ending)
	case 1:
		return format("SELECT a.id FROM (SELECT * FROM %s a WHERE %s ORDER BY a.id LIMIT 3) a %s",
			t.name, where, ending)
	case 2:
		return format("SELECT * FROM products a WHERE id IN (SELECT product_id FROM product_tags "+
			"WHERE tag_id = %s) ORDER BY id", g.argument(tables["tags"], "id"))
	default:
		return format("SELECT %s FROM %s a WHERE %s (SELECT 1 %s) %s %s %s",
			g.outputs(t), t.name, oneOf(g, "EXISTS", "NOT EXISTS"), inner,
			oneOf(g, "AND", "AND", "OR"), where, ending)
	}
}

// modelQuery returns a query to which GORM adds preloads, joins and soft deletes, and a description of that query.
func (g generator) modelQuery() (Loader, string) {
	limit := oneOf(g, -1, 1, 3)
	if g.IntN(3) == 0 {
		where := g.condition(tables["reviews"], "reviews", 1)
		return Finding[[]Review](func(tx *gorm.DB) *gorm.DB {
			return tx.Joins("Author").Where(where.sql, where.args...).Order("reviews.id DESC").Limit(limit)
		}), fmt.Sprint("reviews with authors ", where, limit)
	}
	where, preload := g.condition(tables["products"], "products", 1), oneOf(g, "Tags", "Reviews", "Brand")
	return Finding[[]Product](func(tx *gorm.DB) *gorm.DB {
		return tx.Preload(preload, byID).Where(where.sql, where.args...).Order("id").Limit(limit)
	}), fmt.Sprint("products with ", preload, where, limit)
}
