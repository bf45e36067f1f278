package servers

import (
	"path/filepath"
	"testing"

	"github.com/ginshield/ginshield/internal/testutil"
)

// released is the commit of the last release, as in the Makefile.
const released = "399d22c"

// CheckOutRelease returns a directory with the source of the last release.
func CheckOutRelease(t testing.TB) string {
	dir := t.TempDir()
	archive := filepath.Join(dir, "source.tar")
	run(t, "git", "-C", testutil.ModuleDir(t), "archive", "-o", archive, released)
	run(t, "tar", "-C", dir, "-xf", archive)
	return dir
}
