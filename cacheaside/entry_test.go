package cacheaside

import (
	"testing"

	"github.com/ginshield/ginshield/internal/cache/sealed"
)

func FuzzOpenEntry(f *testing.F) {
	s := stamp{shared: "shared", key: "key"}
	f.Add(entry{refreshAt: 5, expiresAt: 9, value: "value"}.seal("k", s)[5:])
	f.Fuzz(func(t *testing.T, body string) {
		stored := sealed.Seal("k", append(sealed.Start(0), body...))
		e, err := openEntry("k", stored, s, 1)
		if err != nil {
			return
		}
		if again, err := openEntry("k", e.seal("k", s), s, 1); again != e || err != nil {
			t.Errorf("%+v came back as %+v, %v", e, again, err)
		}
		for _, other := range []stamp{{}, {"shared", "ke"}, {"shared", "key" + e.value + "x"}, {"other", "key"}} {
			if _, err := openEntry("k", stored, other, 1); err == nil {
				t.Errorf("it opens under the stamp %v", other)
			}
		}
	})
}
