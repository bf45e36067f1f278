package sqlscan

import (
	"slices"
	"strings"
)

// Ref is a name in an expression, in lower case. Most are columns, but only the schema can tell.
type Ref struct {
	Qualifier string // a source's alias, or ""
	Name      string // "*" for every column
	// Keyword is true if the name has a meaning even where there is no such column.
	Keyword bool
}

func wordSet(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}

var (
	// syntax is the words of an expression or a clause that are not names.
	syntax = wordSet(strings.Join(keywords, " ") + `
		all any array asc at binary both by current_date current_time current_timestamp date day desc epoch exists fetch filter
		first for group having hour interval last leading limit localtime localtimestamp minute month next nulls offset only
		on order over partition regexp rlike row rows second separator share similar some time timestamp to trailing unknown update
		week within year zone`)

	// scalars are the functions that are known to read nothing but their arguments, a clock or chance.
	scalars = wordSet(strings.Join(deterministic, " ") + `
		acos age array_length array_position array_to_string ascii asin atan atan2 bin_to_uuid btrim cardinality ceiling char
		character_length chr clock_timestamp concat_ws convert cos curdate current_date current_timestamp curtime date date_add
		date_format date_part date_sub date_trunc datediff datetime day dayofmonth dayofweek decode degrees elt encode exp extract
		field find_in_set format from_unixtime hour initcap isnull json json_array json_array_length json_build_array
		json_build_object json_extract_path json_extract_path_text json_length json_object json_type json_valid json_value
		jsonb_array_length jsonb_build_array jsonb_build_object jsonb_exists jsonb_extract_path jsonb_extract_path_text jsonb_typeof
		julianday lcase ln locate log log10 lpad md5 minute month now octet_length pi plainto_tsquery position pow power printf
		radians rand random regexp_like regexp_replace repeat reverse row_to_json rpad sign similarity sin split_part sqrt starts_with
		strftime string_to_array strpos substring_index tan time timestampdiff timezone to_char to_date to_json to_jsonb to_number
		to_timestamp to_tsquery to_tsvector translate trunc truncate ts_rank typeof ucase unaccent unhex unix_timestamp unixepoch
		utc_timestamp uuid_to_bin websearch_to_tsquery week weekday year`)

	// aggregates make one value of several rows.
	aggregates = wordSet(`
		array_agg avg bit_and bit_or bit_xor bool_and bool_or count cume_dist dense_rank every first_value group_concat json_agg
		json_arrayagg json_group_array json_group_object json_object_agg json_objectagg jsonb_agg jsonb_object_agg lag last_value
		lead max min mode nth_value ntile percent_rank percentile_cont percentile_disc rank row_number std stddev stddev_pop
		stddev_samp string_agg sum total var_pop var_samp variance`)
)

// ref cuts a leading name such as table.column or table.*.
func (ts tokens) ref() (r Ref, rest tokens, ok bool) {
	i := 0
	for ts.at(i).isName() && ts.at(i+1).is(".") {
		r.Qualifier, i = ts[i].name(), i+2
	}
	if last := ts.at(i); !last.isName() && (i == 0 || !last.is("*")) {
		return Ref{}, ts, false
	}
	r.Name = ts[i].name()
	r.Keyword = i == 0 && ts[0].kind == word && syntax[r.Name]
	return r, ts[i+1:], true
}

// refs returns the names in an expression of a block, and reads its subqueries as blocks of their own.
func (p *selectParser) refs(b *Block, ts tokens) (refs []Ref) {
	for previous := ts.at(-1); len(ts) > 0 && p.err == nil; {
		first := ts[0]
		r, rest, isName := ts.ref()
		switch {
		case first.is("(") && ts.at(1).is("select"):
			var inside tokens
			if inside, rest, isName = ts.group(); !isName {
				p.unexpected(first)
			}
			p.query(inside, b)
		case !isName:
			rest = ts[1:]
		case r.Qualifier == "" && first.is("select", "table", "with", "into", "match", "sql_calc_found_rows"):
			p.unexpected(first)
		case previous.is("in") && p.dialect == SQLite:
			p.fail("it has IN before the table %s", r.Name)
		case previous.is("as", "collate") || previous.is(":") && strings.HasSuffix(p.sql[:previous.end], "::"): // an alias, or a type
		case rest.at(0).is("("):
			p.call(b, r)
		default:
			refs = append(refs, r)
		}
		previous, ts = ts[max(len(ts)-len(rest)-1, 0)], rest
	}
	return slices.Clip(refs)
}

func (p *selectParser) call(b *Block, function Ref) {
	switch name := function.Name; {
	case function.Qualifier == "" && (aggregates[name] || name == "over"):
		b.Direct = false
	case function.Qualifier != "" || !scalars[name] && !function.Keyword:
		p.fail("it calls the function %s, which may read other tables", name)
	}
}
