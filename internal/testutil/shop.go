package testutil

import (
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// AdminToken is the token for the admin routes of the shops that BuildShop starts.
const AdminToken = "test-token"

// Shop is the example, running as a process of its own.
type Shop struct{ *Server }

// ModuleDir returns the directory of ginshield's go.mod.
func ModuleDir(t testing.TB) string {
	t.Helper()
	root, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/ginshield/ginshield").Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.TrimSpace(string(root))
}

// BuildShop compiles the example of the module in moduleDir. It returns a function that starts the example with
// some further flags, and waits until it is healthy.
func BuildShop(t testing.TB, moduleDir string) (start func(flags ...string) Shop) {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "shop")
	build := exec.Command("go", "build", "-C", moduleDir, "-o", binary, "./example")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return func(flags ...string) Shop {
		t.Helper()
		port := FreePort(t)
		// Without -db the shop makes a temporary file, which would outlive SIGKILL. A -db in flags overrides this one.
		command := []string{
			binary,
			"-addr", "127.0.0.1:" + port,
			"-admin-token", AdminToken,
			"-db", filepath.Join(t.TempDir(), "db"),
		}
		s := Shop{Start(t, port, append(command, flags...)...)}
		Eventually(t, "the shop is healthy", func() bool {
			status, _ := s.Do("GET /healthz", "", "")
			return status == http.StatusOK
		})
		return s
	}
}

// Do sends a request such as "GET /me", with a bearer token unless token is empty. If there is no response, it
// returns status 0 and the error's text.
func (s Shop) Do(route, token, body string) (status int, response string) {
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(s.t.Context(), method, "http://"+s.Addr+path, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	request.Close = true
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	answer, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer answer.Body.Close()
	text, _ := io.ReadAll(answer.Body) // a short body fails the caller's comparison
	return answer.StatusCode, string(text)
}
