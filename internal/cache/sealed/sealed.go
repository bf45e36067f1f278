// Package sealed wraps stored bytes in a format version and a checksum.
//
// The checksum covers the key too, so bytes that turn up under another key are
// as corrupt as damaged ones.
package sealed

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"unsafe"
)

const header = 5

// Format is the version of a stored format.
type Format byte

// ErrCorrupt is returned for damaged bytes, and for another format version.
var ErrCorrupt = errors.New("stored value is corrupt or of an unknown format")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Start returns a buffer to append the body to.
func Start(capacity int) []byte { return make([]byte, header, header+capacity) }

// Seal finishes a buffer from Start, which must not be used again.
func (f Format) Seal(key string, buffer []byte) string {
	buffer[0] = byte(f)
	binary.LittleEndian.PutUint32(buffer[1:], f.sum(key, buffer[header:]))
	return unsafe.String(unsafe.SliceData(buffer), len(buffer))
}

// Open returns the body.
func (f Format) Open(key, stored string) (string, error) {
	if len(stored) < header || stored[0] != byte(f) || binary.LittleEndian.Uint32(view(stored[1:])) != f.sum(key, view(stored[header:])) {
		return "", ErrCorrupt
	}
	return stored[header:], nil
}

// sum starts from a value that depends on the format, so that it covers the version too.
func (f Format) sum(key string, body []byte) uint32 {
	return crc32.Update(crc32.Update(uint32(f-1), castagnoli, view(key)), castagnoli, body)
}

// view lends a string's bytes to code that only reads them.
func view(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }
