package testutil

import "testing"

func TestFreePortIsNotGivenTwice(t *testing.T) {
	given := map[string]bool{}
	for range 500 { // without the reservation, some two would almost surely be equal
		port := FreePort(t)
		if given[port] {
			t.Fatalf("port %s was given twice", port)
		}
		given[port] = true
	}
}
