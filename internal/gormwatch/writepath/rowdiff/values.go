package rowdiff

import (
	"bytes"
	"database/sql/driver"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// columnValues holds the values of some rows, by the name of a cached column. A
// column that is missing is not known. Values are as the driver gives them.
type columnValues map[string][]any

// add appends the values of some rows. Each row starts with one value for each of the columns.
func (cv columnValues) add(columns []fleet.Column, rows [][]any) {
	for i, c := range columns {
		values := cv[c.Name]
		for _, row := range rows {
			values = append(values, row[i])
		}
		cv[c.Name] = values
	}
}

// texts returns a column's values as a change set takes them, if they are known.
func (cv columnValues) texts(c fleet.Column) ([]string, bool) {
	values, known := cv[c.Name]
	texts, ok := textsOf(values)
	return texts, known && ok
}

// textsOf returns the exact texts of values, without NULLs. It reports false if some value has no dependable text,
// as a float or a time has not.
func textsOf(values []any) (texts []string, ok bool) {
	for _, v := range values {
		text, kind := colkey.Exact(v)
		if kind == colkey.Other {
			return nil, false
		}
		if kind != colkey.Null {
			texts = append(texts, text)
		}
	}
	return texts, true
}

// givenTexts returns the texts of values written in a statement. It reports
// false if one is computed, or of a type that the database would convert.
func givenTexts(c fleet.Column, values ...sqlscan.Value) (texts []string, ok bool) {
	for _, v := range values {
		text, kind := colkey.InColumn(v.Arg, c.Integer)
		if v.Origin != sqlscan.Given || kind == colkey.Other {
			return nil, false
		}
		if kind != colkey.Null {
			texts = append(texts, text)
		}
	}
	return texts, true
}

func argsOf(values []sqlscan.Value) []any {
	args := make([]any, len(values))
	for i, v := range values {
		args[i] = v.Arg
	}
	return args
}

// copyArgs returns arguments that the program can no longer change, as it can
// through a pointer or a slice of bytes.
func copyArgs(args []any) (copies []any, ok bool) {
	for _, arg := range args {
		value, err := driver.DefaultParameterConverter.ConvertValue(arg)
		if huge, isUint := arg.(uint64); isUint { // the converter refuses the high bit
			value, err = huge, nil
		}
		if err != nil {
			return nil, false
		}
		if b, isBytes := value.([]byte); isBytes {
			value = bytes.Clone(b)
		}
		copies = append(copies, value)
	}
	return copies, true
}
