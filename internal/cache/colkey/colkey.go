// Package colkey turns a column's value into the key under which readers, writers
// and filters agree on it.
//
// A database may find the row "abc" when asked for "ABC ", and a writer that has no
// lookup cannot know the reader's rules. If keys were exact:
//
//  1. A reader asks for "ABC", finds the row "abc", and caches it under "ABC".
//  2. A writer updates the row, and invalidates "abc".
//  3. The entry under "ABC" is still served.
//
// So keys are folded, the same way everywhere, by case, accents, width, script variants and trailing spaces.
// Values that fold alike share their invalidations and their filter bits, and nothing else: each spelling has its
// own entry. The price is that a filter cannot reject a wrong spelling of a real key; see Spelling.
//
// Start at Exact and Of, in colkey.go. The keys of the Bloom filters are in spelling.go.
package colkey

import (
	"database/sql/driver"
	"encoding/hex"
	"reflect"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/ginshield/ginshield/internal/keytext"
)

// Kind is what a value is to the database.
type Kind int

// The kinds.
const (
	Other Kind = iota // floats, times and the like, which have no dependable text
	Null
	Integer
	Text
)

// Exact returns a value's text as the driver would send it, and the value's kind. The text is empty for Null and Other.
func Exact(value any) (string, Kind) {
	switch v := value.(type) {
	case nil:
		return "", Null
	case int64:
		return strconv.FormatInt(v, 10), Integer
	case string:
		return v, Text
	case []byte:
		if v == nil {
			return "", Null
		}
		return string(v), Text
	case driver.Valuer: // the converter below calls it
	default:
		if rv := reflect.Indirect(reflect.ValueOf(v)); rv.CanUint() { // the converter refuses the high bit
			return strconv.FormatUint(rv.Uint(), 10), Integer
		}
	}
	converted, err := driver.DefaultParameterConverter.ConvertValue(value)
	switch converted.(type) {
	case nil, int64, string, []byte:
		if err == nil {
			return Exact(converted)
		}
	}
	return "", Other
}

// TextOf returns Exact's text alone.
func TextOf(value any) string {
	text, _ := Exact(value)
	return text
}

// InColumn is Exact for a value that is compared with, or written to, a column of integers or of text. The kind is
// Other if the database would have to convert the value, since the result might then have another text.
func InColumn(value any, integers bool) (string, Kind) {
	text, kind := Exact(value)
	if kind == Text && integers {
		if _, err := strconv.ParseUint(text, 10, 64); err == nil {
			kind = Integer
		}
	}
	if kind != Null && (kind == Integer) != integers {
		return "", Other
	}
	return text, kind
}

// Of returns the key for a value's exact text. It is short, and has no spaces.
func Of(exact string) string { return keytext.Safe(fold(exact)) }

var (
	// letters replaces the letters that collations equate with others, and that Unicode does not decompose.
	letters = strings.NewReplacer(
		"ß", "s", "æ", "ae", "œ", "oe", "ø", "o", "đ", "d", "ð", "d", "ł", "l", "ħ", "h",
		"ґ", "г", "ך", "כ", "ם", "מ", "ן", "נ", "ף", "פ", "ץ", "צ",
		"ぁ", "あ", "ぃ", "い", "ぅ", "う", "ぇ", "え", "ぉ", "お", "っ", "つ",
		"ゃ", "や", "ゅ", "ゆ", "ょ", "よ", "ゎ", "わ", "ゕ", "か", "ゖ", "け",
	)
	uuidDash = strings.NewReplacer("-", "", "{", "", "}", "")
)

// fold reduces a text to one form for all the texts that some database may hold equal to it. Instances must agree
// on the result, so a change here needs a new fleet.Protocol.
func fold(s string) string {
	if strings.Trim(s, "0123456789") == "" {
		return strings.TrimLeft(s, "0") // a numeric column reads 007 as 7
	}
	if isBinaryUUID(s) {
		return fold(hex.EncodeToString([]byte(s))) // a UUID sent as bytes comes back as text
	}
	if !utf8.ValidString(s) {
		return s
	}
	if strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' }) {
		s = letters.Replace(strings.Map(foldRune, norm.NFKD.String(s)))
	}
	s = strings.ToLower(strings.TrimRight(s, " "))
	if len(s) > 32 && len(s) <= 41 { // perhaps a UUID with dashes or braces
		if bare := uuidDash.Replace(s); len(bare) == 32 {
			s = bare
		}
	}
	for strings.Contains(s, "ss") { // ß is "s" to some collations and "ss" to others
		s = strings.ReplaceAll(s, "ss", "s")
	}
	if strings.Trim(s, "0123456789") == "" {
		return fold(s)
	}
	return s
}

// isBinaryUUID reports whether s is 16 bytes that do not read as text.
func isBinaryUUID(s string) bool {
	return len(s) == 16 && (!utf8.ValidString(s) || strings.ContainsFunc(s, unicode.IsControl))
}

// foldRune folds one rune of a decomposed text. It returns -1 for a mark, or a format or control character, which
// is to be dropped.
func foldRune(r rune) rune {
	switch {
	case unicode.In(r, unicode.Mn, unicode.Cf, unicode.Cc):
		return -1
	case r > 0xFFFF: // MySQL's older collations hold all of these equal
		return utf8.RuneError
	case unicode.IsDigit(r): // every script's digits run from its zero
		zero := r
		for unicode.IsDigit(zero - 1) {
			zero--
		}
		return '0' + (r-zero)%10
	case 'ァ' <= r && r <= 'ヶ': // katakana to hiragana
		return r - 'ァ' + 'ぁ'
	}
	return unicode.ToLower(unicode.ToUpper(r))
}
