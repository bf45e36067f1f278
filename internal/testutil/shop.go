package testutil

import (
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// AdminToken is the token of the shops that BuildShop starts.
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

// BuildShop compiles the example of the module in a directory, and returns a
// function that starts it.
func BuildShop(t testing.TB, moduleDir string) (start func(flags ...string) Shop) {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "shop")
	if out, err := exec.Command("go", "build", "-C", moduleDir, "-o", binary, "./example").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return func(flags ...string) Shop {
		t.Helper()
		port := FreePort(t)
		// The shop's own temporary file would outlive SIGKILL. A later -db wins.
		command := []string{binary, "-addr", "127.0.0.1:" + port, "-admin-token", AdminToken, "-db", filepath.Join(t.TempDir(), "db")}
		s := Shop{Start(t, port, append(command, flags...)...)}
		Eventually(t, "the shop is healthy", func() bool { status, _ := s.Do("GET /healthz", "", ""); return status == http.StatusOK })
		return s
	}
}

// Do sends a request such as "GET /me", with a bearer token unless that is empty.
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
