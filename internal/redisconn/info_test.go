package redisconn

import "testing"

func TestRunIDOfZeroIsNoIdentity(t *testing.T) {
	const own, other, constant = "# Server\r\nrun_id:0a1\r\n", "# Server\r\nrun_id:b20\r\n", "# Server\r\nrun_id:0\r\n"
	for _, c := range []struct {
		masters []info
		want    string
	}{
		{[]info{own}, "0a1"},
		{[]info{other, own, other}, "0a1b20"},
		{[]info{constant}, ""},
		{[]info{own, constant}, ""},
	} {
		if got := identityOf(c.masters); got != c.want {
			t.Errorf("%q: got %q, want %q", c.masters, got, c.want)
		}
	}
}
