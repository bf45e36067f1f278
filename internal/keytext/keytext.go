// Package keytext turns arbitrary text into bounded parts of store keys.
package keytext

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
)

const maxPlain = 40

// Digest returns 22 URL-safe characters that stand for s without revealing it.
func Digest(s string) string {
	sum := sha256.Sum256([]byte(s))
	var text [22]byte
	base64.RawURLEncoding.Encode(text[:], sum[:16])
	return string(text[:])
}

// Safe returns s if it is short and plain, and otherwise its digest behind a
// mark that no plain text has. Different inputs give different results.
func Safe(s string) string {
	plain := len(s) > 0 && len(s) <= maxPlain
	for i := 0; plain && i < len(s); i++ {
		c := s[i]
		plain = 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || 'A' <= c && c <= 'Z' || c == '-' || c == '_' || c == '.'
	}
	if plain {
		return s
	}
	return "#" + Digest(s)
}

// RandomLen is the length of Random's result.
const RandomLen = 16

// Random returns 80 random bits as letters and digits.
func Random() string { return rand.Text()[:RandomLen] }
