package identity

import (
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/ginshield/ginshield/internal/testutil"
)

func TestUserIDs(t *testing.T) {
	type Registered struct{ Subject string }
	type claims struct {
		*Registered
		UID uuid.UUID
	}
	id := uuid.New()
	for _, c := range []struct {
		stored     any
		path, want string
	}{
		{7, "", "7"}, {uint8(7), "", "7"}, {"ann", "", "ann"}, {testutil.Ptr(int64(7)), "", "7"}, {id, "", id.String()},
		{&claims{Registered: &Registered{"ann"}}, "Subject", "ann"}, {claims{UID: id}, "UID", id.String()},
		{map[string]any{"user": map[string]any{"id": 12345678.0}}, "user id", "12345678"},
		{nil, "", ""}, {0, "", ""}, {"", "", ""}, {uuid.Nil, "", ""}, {(*claims)(nil), "UID", ""},
		{claims{UID: id}, "Subject", ""}, {map[string]any{}, "sub", ""},
	} {
		if got, err := UserID(c.stored, strings.Fields(c.path)); got != c.want || err != nil {
			t.Errorf("%#v: got %q, %v", c.stored, got, err)
		}
	}
	if _, err := UserID(map[string]any{"sub": "ann"}, []string{"Subject"}); err == nil {
		t.Error("a wrong map key went unnoticed")
	}
	for _, path := range [][]string{nil, {"Nope"}} {
		if _, err := UserID(claims{UID: id}, path); err == nil {
			t.Errorf("path %q found an id", path)
		}
	}
}
