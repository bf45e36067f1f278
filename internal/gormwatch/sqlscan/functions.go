package sqlscan

import (
	"slices"
	"strings"
	"unicode"
)

func wordSet(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}

var (
	// scalars are the built-in functions that read nothing but their arguments and the session's settings.
	scalars = wordSet(strings.Join(deterministic, " ") + `
		acos array_append array_cat array_length array_position array_remove array_to_string ascii asin atan atan2
		bin_to_uuid bit_count btrim cardinality ceiling char character_length chr concat_ws convert convert_tz cos
		crc32 date date_add date_format date_part date_sub date_trunc datediff datetime day dayname dayofmonth
		dayofweek dayofyear decode degrees elt encode exp extract field find_in_set format from_unixtime
		generate_series hour initcap isnull json json_array json_array_elements json_array_elements_text
		json_array_length json_build_array json_build_object json_contains_path json_each json_extract_path
		json_extract_path_text json_keys json_length json_object json_overlaps json_quote json_search json_type
		json_valid json_value jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array
		jsonb_build_object jsonb_each jsonb_each_text jsonb_exists jsonb_extract_path jsonb_extract_path_text
		jsonb_typeof julianday last_day lcase ln locate log log10 log2 lpad make_date make_interval md5 minute month
		monthname octet_length phraseto_tsquery pi plainto_tsquery position pow power printf quarter radians
		regexp_like regexp_replace regexp_substr repeat reverse row row_to_json rpad second setweight sha1 sha2 sign
		similarity sin split_part sqrt starts_with str_to_date strftime string_to_array strpos substring_index tan
		time timestampadd timestampdiff timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery
		to_tsvector translate trunc truncate ts_headline ts_rank ts_rank_cd typeof ucase unaccent unhex
		unix_timestamp unixepoch unnest uuid_to_bin websearch_to_tsquery week weekday year yearweek`)

	// aggregates make one value of several rows.
	aggregates = wordSet(`
		array_agg avg bit_and bit_or bit_xor bool_and bool_or count cume_dist dense_rank every first_value group_concat
		json_agg json_arrayagg json_group_array json_group_object json_object_agg json_objectagg jsonb_agg
		jsonb_object_agg lag last_value lead max min mode nth_value ntile percent_rank percentile_cont percentile_disc
		rank row_number std stddev stddev_pop stddev_samp string_agg sum total var_pop var_samp variance`)

	// clockWords read the clock, with or without parentheses.
	clockWords = wordSet(`current_date current_time current_timestamp localtime localtimestamp
		utc_date utc_time utc_timestamp`)
	// clockFunctions read the clock or are random, whatever their arguments.
	clockFunctions = wordSet(`age clock_timestamp curdate curtime gen_random_uuid now rand random randomblob
		statement_timestamp sysdate timeofday transaction_timestamp uuid`)
	// dateFunctions read the clock if they get fewer arguments than the number here, and on SQLite also if an
	// argument says "now".
	dateFunctions = map[string]int{
		"date": 1, "datetime": 1, "julianday": 1, "time": 1, "unix_timestamp": 1, "unixepoch": 1, "strftime": 2,
	}

	// sessionWords depend on the connection, and need no parentheses.
	sessionWords = wordSet(`current_catalog current_role current_schema current_user session_user system_user`)
	// sessionFunctions depend on what the connection has done before, or change its state.
	sessionFunctions = wordSet(`changes connection_id current_setting currval found_rows last_insert_id
		last_insert_rowid lastval nextval pg_backend_pid row_count set_config setval total_changes
		current_user database session_user user`)

	// beforeParentheses are the words that a parenthesis may follow without being a call.
	beforeParentheses = wordSet(strings.Join(keywords, " ") + `
		against all any array by conflict decimal elseif elsif except exists filter group having index intersect join
		key lateral limit match numeric on over return returning select set some union using value values varchar
		where while
		bigint binary datetime double enum float int smallint timestamp tinyint varbinary`)
)

func isBuiltIn(name string) bool {
	return scalars[name] || aggregates[name] || clockWords[name] || clockFunctions[name] || sessionFunctions[name]
}

// unknownCalls returns the names before a parenthesis that are neither syntax nor known functions.
func (ts tokens) unknownCalls() (names []string) {
	for i, t := range ts {
		if !t.isName() || !ts.at(i+1).is("(") && !ts.at(i-1).is("call") {
			continue
		}
		if name := t.name(); ts.at(i-1).is(".") || !isBuiltIn(name) && !beforeParentheses[name] {
			names = append(names, name)
		}
	}
	return names
}

// clockTexts are the words that a database turns into a time by its clock, where it expects a date.
var clockTexts = []string{"now", "subsec", "subsecond", "today", "tomorrow", "yesterday"}

// SaysNow reports whether a database may take a text for a moment that depends on its clock. Any word of the text
// counts, since PostgreSQL skips punctuation, and allows a time, a zone, an array or a range around the word.
func SaysNow(text string) bool {
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return !unicode.IsLetter(r) }) {
		if slices.ContainsFunc(clockTexts, func(clock string) bool { return strings.EqualFold(word, clock) }) {
			return true
		}
	}
	return false
}
