// Package keytext turns arbitrary text into parts of Redis and memcached keys. Each part is short,
// and has no space, colon or brace, so a client's input cannot change a key's structure or its
// Cluster slot. Stored keys are made of these parts, so the results of Safe and Digest must not
// change.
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

// Safe returns s if it is 1 to 40 letters, digits and _.- characters. Otherwise it returns "#" and
// the digest of s. No unchanged text has a "#", so different inputs give different results.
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
