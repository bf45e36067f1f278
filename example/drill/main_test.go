package main

import (
	"strings"
	"testing"
)

func TestMalformedRedisURLIsNotRepeatedWithItsPassword(t *testing.T) {
	err := run("redis://:secret@%zz")
	if err == nil || strings.Contains(err.Error(), "secret") || !strings.Contains(err.Error(), "invalid URL escape") {
		t.Errorf("got %v", err)
	}
}
