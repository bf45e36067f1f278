package manual

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/testutil"
)

func (s snippet) isReadmeProgram() bool { return s.isProgram() && filepath.Base(s.page) == "README.md" }

func TestProgramInTheReadmeLimitsBansAndCaches(t *testing.T) {
	t.Parallel()
	all, redis, port, dir := snippets(t), testutil.Redis(t), testutil.FreePort(t), t.TempDir()
	source := strings.NewReplacer(
		"127.0.0.1:6379", redis.Addr,
		":8080", ":"+port,
		"shop.db", filepath.Join(dir, "shop.db"),
	).Replace(all[slices.IndexFunc(all, snippet.isReadmeProgram)].code)
	program := filepath.Join(dir, "shop")
	goWith(t, "main.go", source, "build", "-o", program)
	server, rdb := testutil.Start(t, port, program), testutil.Client(t, redis.Addr)
	send := func(method, path string) string {
		request := must(http.NewRequestWithContext(t.Context(), method, "http://"+server.Addr+path, nil))
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err, server.Output())
		}
		defer response.Body.Close()
		return fmt.Sprintf("%d %s", response.StatusCode, must(io.ReadAll(response.Body)))
	}

	for _, step := range [][3]string{
		{"GET", "/products/1", `200 {"ID":1,"Stock":100}`},
		{"GET", "/products", `200 [{"ID":1,"Stock":100}]`},
		{"POST", "/products/1/buy", `200 {"sold":1}`},
		{"GET", "/products/1", `200 {"ID":1,"Stock":99}`},
		{"GET", "/products", `200 [{"ID":1,"Stock":99}]`},
		{"GET", "/products/2", "404 "},
		{"GET", "/products/1%20OR%201=1", "404 "},
	} {
		if got := send(step[0], step[1]); got != step[2] {
			t.Errorf("%s %s: got %s, want %s", step[0], step[1], got, step[2])
		}
	}
	testutil.Eventually(t, "the response is cached", func() bool {
		time.Sleep(50 * time.Millisecond) // to stay within the limit
		response, err := http.Get("http://" + server.Addr + "/products")
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		return response.Header.Get("Cache-Status") == "ginshield; hit"
	})
	for _, status := range []string{"429", "403"} {
		floods := func() bool {
			return slices.ContainsFunc(make([]int, 50), func(int) bool {
				return strings.HasPrefix(send("GET", "/products/1"), status)
			})
		}
		testutil.Eventually(t, "a flood gets "+status, floods)
	}
	if len(testutil.Keys(t, rdb, "ginshield:e:*")) == 0 {
		t.Error("nothing is cached in Redis")
	}
	server.Restart()
	if got := send("GET", "/products/1"); !strings.HasPrefix(got, "403") {
		t.Errorf("after a restart, the banned address got %s", got)
	}
}
