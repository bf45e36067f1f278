// Package sealed wraps stored bytes in a format version and a checksum.
//
// The stored form is one byte of version, a CRC-32C and the body. The checksum covers the key too, so bytes that
// turn up under another key count as corrupt, like damaged ones.
package sealed

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"unsafe"
)

// header is the length of the version and the checksum.
const header = 5

// Format is the version of a stored format.
type Format byte

// ErrCorrupt is returned for damaged bytes, and for another format version.
var ErrCorrupt = errors.New("stored value is corrupt or of an unknown format")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Start returns a buffer with room for the header, and the capacity for a body of the given size. Append the body
// to the buffer, and pass the result to Seal.
func Start(capacity int) []byte { return make([]byte, header, header+capacity) }

// Seal fills in the header of a buffer from Start, and returns the stored form. The result shares the buffer's
// memory, so the buffer must not be used again.
func (f Format) Seal(key string, buffer []byte) string {
	buffer[0] = byte(f)
	binary.LittleEndian.PutUint32(buffer[1:], f.sum(key, buffer[header:]))
	return unsafe.String(unsafe.SliceData(buffer), len(buffer))
}

// Open returns the body of a value that was sealed in this format under this key, or else ErrCorrupt.
func (f Format) Open(key, stored string) (string, error) {
	if len(stored) < header || stored[0] != byte(f) {
		return "", ErrCorrupt
	}
	body := stored[header:]
	if binary.LittleEndian.Uint32(view(stored[1:])) != f.sum(key, view(body)) {
		return "", ErrCorrupt
	}
	return body, nil
}

// sum returns the checksum of a key and a body. Its initial value depends on the format, so it covers the version too.
func (f Format) sum(key string, body []byte) uint32 {
	return crc32.Update(crc32.Update(uint32(f-1), castagnoli, view(key)), castagnoli, body)
}

// view returns a string's bytes without copying them. The caller must not modify them.
func view(s string) []byte { return unsafe.Slice(unsafe.StringData(s), len(s)) }
