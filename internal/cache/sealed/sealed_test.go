package sealed

import (
	"errors"
	"testing"
)

func TestBodyOpensOnlyUnharmedAndUnderItsKey(t *testing.T) {
	stored := Format(1).Seal("12345", append(Start(4), "6789"...))
	body, err := Format(1).Open("12345", stored)
	// The header is format 1, and the CRC-32C of "123456789".
	if stored != "\x01\x83\x92\x06\xe36789" || body != "6789" || err != nil {
		t.Fatalf("%q opens as %q, %v", stored, body, err)
	}
	if _, err := Format(1).Open("other", stored); !errors.Is(err, ErrCorrupt) {
		t.Errorf("under another key: %v", err)
	}
	if _, err := Format(2).Open("12345", stored); !errors.Is(err, ErrCorrupt) {
		t.Errorf("in another format: %v", err)
	}
	for i := range len(stored) {
		flipped := []byte(stored)
		flipped[i] ^= 2
		for _, damaged := range []string{string(flipped), stored[:i]} {
			if _, err := Format(1).Open("12345", damaged); !errors.Is(err, ErrCorrupt) {
				t.Errorf("%q: %v", damaged, err)
			}
		}
	}
}
