package colkey

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ginshield/ginshield/internal/keytext"
)

var dashedUUID = regexp.MustCompile(`(?i)^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// IsUUID reports whether text is a UUID in its usual form, with dashes.
func IsUUID(text string) bool { return len(text) == 36 && dashedUUID.MatchString(text) }

// Spelling returns the filter key that says that some row has exactly this spelling of a text key.
//
// Any number of spellings fold to one key, and all of them pass a filter that holds that key. So the filter also
// holds a key for the spelling that a row really has. The spelling key only decides which misses are rationed,
// never what is found.
//
// The usual spellings, which are the folded key or a UUID all in one case, need no such key: there are only a few
// of them for each folded key. For those, Spelling returns false.
func Spelling(exact string) (key string, needed bool) {
	lower := strings.ToLower(exact)
	oneCase := exact == lower || exact == strings.ToUpper(lower)
	isUsual := oneCase && (fold(exact) == lower || IsUUID(exact))
	if isUsual || isBinaryUUID(exact) {
		return "", false
	}
	return keytext.Digest("=" + exact), true
}

// FilterKey returns the filter key that is shared by all the values that fold like this one. Writers send filter
// keys through Redis, so each is a digest, which gives no secret away.
func FilterKey(exact string) string { return keytext.Digest(":" + fold(exact)) }

// AppendFilterKeys appends what a filter must hold for a row with this value.
func AppendFilterKeys(keys []string, exact string, integer bool) []string {
	keys = append(keys, FilterKey(exact))
	if integer {
		return keys
	}
	if key, needed := Spelling(exact); needed {
		keys = append(keys, key)
	}
	if endsInSpace(exact) {
		keys = append(keys, Padded(exact))
	}
	return keys
}

// Padded returns the filter key that says that some row's value folds like this one, and ends in a space.
func Padded(exact string) string { return keytext.Digest("+" + fold(exact)) }

// endsInSpace reports whether a text ends in a space, in a character that a collation may take for a space, or in
// one that it may ignore after a space.
func endsInSpace(exact string) bool {
	last, _ := utf8.DecodeLastRuneInString(exact)
	return exact != "" && (unicode.IsSpace(last) || foldRune(last) < 0)
}
