package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
)

// besideRelease builds a command against this code and against the last release. The function that it
// returns runs the two in turns, and prints the medians of the figures that they print.
func besideRelease(b *testing.B, command string) func(title, redisAddr string, args ...string) {
	const turns = 9
	release := servers.CheckOutRelease(b)
	must(0, os.CopyFS(filepath.Join(release, command), os.DirFS(command)))
	var programs [2]string
	for side, dir := range []string{".", release} {
		programs[side] = filepath.Join(b.TempDir(), command)
		must(exec.Command("go", "build", "-C", dir, "-o", programs[side], "./"+command).Output())
	}
	return func(title, redisAddr string, args ...string) {
		var figures [2][]float64
		var ratios []float64
		for turn := range turns {
			for side, program := range programs {
				out := must(exec.Command(program, append([]string{"-redis", redisAddr}, args...)...).Output())
				figures[side] = append(figures[side], must(strconv.ParseFloat(string(out), 64)))
			}
			ratios = append(ratios, figures[0][turn]/figures[1][turn])
		}
		fmt.Printf("%s: %7.0f  the release %7.0f  ratio %.2f (%.2f to %.2f)\n",
			title, median(figures[0]), median(figures[1]), median(ratios), slices.Min(ratios), slices.Max(ratios))
	}
}

// BenchmarkQueryHit takes turns with the last release, which checked one version key for each table.
func BenchmarkQueryHit(b *testing.B) {
	run, addr := besideRelease(b, "queryhits"), testutil.Redis(b).Addr
	for _, rows := range []string{"1", "20", "500"} {
		run(fmt.Sprintf("Query hits a second, of %3s rows", rows), addr, "-rows", rows)
	}
}

func BenchmarkWriteCost(b *testing.B) {
	run, addr := besideRelease(b, "writecost"), testutil.Redis(b).Addr
	run("µs that the plugin adds to a write by key, on loopback", addr)
	far := servers.NewRelay(b, addr)
	far.Delay(2 * time.Millisecond)
	run("the same with Redis 2 ms away", far.Addr, "-rows", "50")
}
