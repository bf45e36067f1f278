package depend

import (
	"strconv"
	"strings"
)

// A page of a list that is sorted by an integer key depends on the rows up to its last row, and not on rows that
// are added after that one. Hashes cannot be ordered, so keys are grouped into ranges that nest like the digits of
// a number: all the keys of four hex digits, those among them that start with 1, with 1f, and with 1f3. The last
// digit is left out, so the smallest range holds 16 keys. A write names every range that holds its row's key. A
// page names a few dozen ranges that together cover all the keys up to its last.

const (
	hexDigits = "0123456789abcdef"
	maxDigits = 15
)

// rangeOf stands for the rows whose key, as digitsOf gives it, has this many digits and starts with prefix.
func rangeOf(table, column string, digits int, prefix string) Rows {
	return Rows(hash("range", table, strings.ToLower(column), strconv.Itoa(digits), prefix))
}

// outOfRange stands for the rows whose value is negative, or no integer.
func outOfRange(table, column string) Rows { return rangeOf(table, column, 0, "") }

// digitsOf returns a value's hex digits, without the last.
func digitsOf(value uint64) string { return strconv.FormatUint(value>>4, 16) }

// Around returns the ranges that hold a value, which is given by its exact text.
func Around(table, column, exact string) (ranges []Rows) {
	value, err := strconv.ParseUint(exact, 10, 64)
	if err != nil {
		return []Rows{outOfRange(table, column)}
	}
	digits := digitsOf(value)
	for n := range len(digits) + 1 {
		ranges = append(ranges, rangeOf(table, column, len(digits), digits[:n]))
	}
	return ranges
}

// UpTo returns ranges that hold every value up to last, in ascending or descending order.
func UpTo(table, column string, last uint64, descending bool) []Rows {
	digits := digitsOf(last)
	ranges := []Rows{outOfRange(table, column), rangeOf(table, column, len(digits), digits)}
	comesBefore := func(a, b int) bool { return a != b && (a < b) != descending }
	for length := 1; length <= maxDigits; length++ {
		if comesBefore(length, len(digits)) {
			ranges = append(ranges, rangeOf(table, column, length, ""))
		}
	}
	for n := range len(digits) {
		for _, digit := range hexDigits {
			if comesBefore(int(digit), int(digits[n])) {
				ranges = append(ranges, rangeOf(table, column, len(digits), digits[:n]+string(digit)))
			}
		}
	}
	return ranges
}
