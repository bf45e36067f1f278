package databases

import (
	"math/rand/v2"
	"regexp"
	"strings"
)

// grammar gives each symbol its productions, in which <symbol> stands for another.
// A production that starts with "s:", "p:" or "m:", or several of those letters, is for
// SQLite, PostgreSQL or MySQL alone. The first of each symbol ends the recursion.
var grammar = map[string][]string{
	"query": {
		"<block>",
		"<block>",
		"<block> ORDER BY 1 <limit>",
		"<block> <combine> <block>",
		"pm:(<block>) <combine> (<query>)",
		"WITH <alias> AS (<query>) <block>",
		"WITH <table> AS (<query>) <block>",
		"WITH RECURSIVE <table> (n) AS (SELECT 1 FROM <table>), <table> AS (SELECT 1 AS n FROM <table>) <block>",
		"p:SELECT n FROM (TABLE <table>) <alias>",
		"sp:VALUES (<expression>)",
	},
	"combine": {"UNION", "UNION ALL", "EXCEPT", "INTERSECT"},
	"limit": {
		"",
		"LIMIT 5",
		"LIMIT 5 OFFSET 1",
		"sm:LIMIT 1, 2",
		"sp:LIMIT (<query>)",
		"p:FETCH FIRST 2 ROWS ONLY",
		"p:OFFSET (<query>) ROWS",
	},
	"block": {
		"SELECT 1 AS n FROM <table>",
		"SELECT <output> FROM <sources> <where>",
		"SELECT <output> <gap> FROM <gap> <sources> <where>",
		"SELECT DISTINCT <output> FROM <sources>",
		"SELECT <aggregate> <named> FROM <sources> <where>",
		"SELECT max(1) AS n FROM <sources> GROUP BY <expression> HAVING <condition>",
		"SELECT <output>",
		"p:SELECT DISTINCT ON (<expression>) <output> FROM <sources>",
		"SELECT sum(1) OVER w FROM <table> WINDOW w AS (ORDER BY <expression>)",
	},
	"gap":    {"", "/* FROM <table> */", "-- , <table>\n", "p:/* /* */ FROM <table> */", "m:# , <table>\n", "p:--\r"},
	"output": {"1 AS n", "<expression> <named>"},
	"named":  {"AS n", "AS n", "", "AS <keyword>", "<keyword>", "sm:'n'"},
	"aggregate": {
		"count(*)",
		"max(<expression>)",
		"sp:count(*) FILTER (WHERE <condition>)",
		"p:percentile_cont(0.5) WITHIN GROUP (ORDER BY <expression>)",
		"m:group_concat(<expression> ORDER BY <expression> SEPARATOR 'from')",
		"rank() OVER (PARTITION BY <expression> ORDER BY <expression>)",
	},
	"sources": {
		"<source>",
		"<source>",
		"<source>, <sources>",
		"<source> <join> <source> ON <condition>",
		"<source> CROSS JOIN <source>",
		"<source> JOIN <source> USING (n)",
		"<source> NATURAL JOIN <source>",
		"(<source> JOIN <source> ON <condition>)",
		"m:<source> STRAIGHT_JOIN <source>",
	},
	"join": {"JOIN", "LEFT JOIN", "LEFT OUTER JOIN", "RIGHT JOIN", "INNER JOIN"},
	"source": {
		"<table>",
		"<table> <alias>",
		"<table> AS <alias>",
		"(<query>) <alias>",
		"p:ONLY <table>",
		"p:LATERAL (<query>) <alias>",
		"s:main.<table>",
		"p:public.<table>",
		"m:<table> <alias> USE INDEX (PRIMARY)",
		"s:<table> NOT INDEXED",
		"p:generate_series(1, (<query>)) <alias>",
		"s:'t1'",
	},
	"where": {"", "WHERE <condition>", "WHERE <condition>"},
	"condition": {
		"1 = 1",
		"<expression> = <expression>",
		"<expression> IN (<query>)",
		"<expression> NOT IN (1, <expression>)",
		"EXISTS (<query>)",
		"<condition> AND <condition>",
		"(<condition> OR NOT <condition>)",
		"<expression> BETWEEN <expression> AND <expression>",
		"sp:<expression> IS DISTINCT FROM <expression>",
		"<expression> IS NOT NULL",
		"pm:<expression> > ALL (<query>)",
		"s:<expression> IN <table>",
		"p:<expression> = ANY (ARRAY(<query>))",
	},
	"expression": {
		"1",
		"n",
		"n",
		"<keyword>",
		"<alias>.<keyword>",
		"(<query>)",
		"(<query>)",
		"<expression> + <expression>",
		"coalesce(<expression>, <expression>)",
		"CASE WHEN <condition> THEN <expression> ELSE <expression> END",
		"CAST(<expression> AS decimal(9, 2))",
		"p:<expression>::int",
		"length('a''from <table>')",
		"pm:extract(year FROM date '2020-01-01')",
		"pm:length(substring('abc' FROM 1 FOR 2))",
		"pm:length(trim(BOTH 'a' FROM 'abc'))",
		"p:length($x$ ' from <table> $x$)",
		`m:length('\\')`,
		"p:(ARRAY[<expression>])[1]",
	},
	"table":   append([]string{"t1", "t2", "t3", "t4", "t1", "t2", "t3", "t4"}, keywords...),
	"alias":   append([]string{"x", "y", "z", "x", "y", "z", "t1", "t2"}, keywords...),
	"keyword": append([]string{"n", "from", "order", "group", "where", "union", "limit"}, keywords...),

	"write": {
		"UPDATE <table> SET n = 2",
		"UPDATE <table> <alias> SET <keyword> = <expression> <where>",
		"DELETE <gap> FROM <table> <where>",
		"INSERT INTO <table> (n) <query>",
		"INSERT INTO <gap> <table> (n) VALUES (<expression>)",
		"sm:REPLACE INTO <table> (n) VALUES (3)",
		"sp:WITH <alias> AS (<query>) <write>",
		"p:WITH <alias> AS (<write> RETURNING 1) <query>",
		"s:UPDATE OR IGNORE <table> SET n = 2",
		"sp:UPDATE <table> SET n = 2 FROM <sources>",
		"p:DELETE FROM ONLY <table> USING <sources>",
		"p:EXPLAIN ANALYZE <write>",
		"sp:<query>; <write>",
		"p:MERGE INTO <table> USING <source> ON true WHEN MATCHED THEN DELETE",
		"m:UPDATE <source> JOIN <table> x SET x.n = 2",
		"m:DELETE x FROM <source> JOIN <table> x",
		"m:SET STATEMENT max_statement_time = 9 FOR <change>",
		"m:ANALYZE <write>",
		"m:INSERT <table> SET n = 5",
		"m:/*! <write> */",
		"m:IF 1 THEN <change>; END IF",
	},
	// MariaDB 10.11 crashes where IF and SET STATEMENT contain each other.
	"change": {"UPDATE <table> SET n = 2", "DELETE FROM <table> <where>", "INSERT INTO <table> (n) <query>"},
}

// keywords are names of tables and columns too. Each dialect reserves some, and rejects the statements that use those.
var keywords = strings.Fields(`at between delete end escape filter first insert key last nulls ` +
	`of offset only over partition range
	replace returning row rows set share update value values window within zone`)

var (
	symbol     = regexp.MustCompile(`<[a-z]+>`)
	forDialect = regexp.MustCompile(`^[spm]+:`)
)

// generate expands a symbol to some depth, for the dialect that starts with a letter.
func generate(random *rand.Rand, dialect byte, name string, depth int) string {
	productions := grammar[name]
	production := productions[0]
	for isName := name == "table" || name == "alias" || name == "keyword"; depth > 0 || isName; {
		production = productions[random.IntN(len(productions))]
		if isName && random.IntN(2) == 0 {
			production = productions[random.IntN(6)] // so that most statements are valid
		}
		only := forDialect.FindString(production)
		if only == "" || strings.IndexByte(only, dialect) >= 0 {
			production = production[len(only):]
			break
		}
	}
	return symbol.ReplaceAllStringFunc(production, func(next string) string {
		return generate(random, dialect, strings.Trim(next, "<>"), depth-1)
	})
}
