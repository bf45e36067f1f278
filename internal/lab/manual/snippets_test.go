package manual

import (
	"encoding/json"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// snippet is one block of Go.
type snippet struct {
	page string
	line int
	code string
}

func snippets(t *testing.T) (all []snippet) {
	for _, page := range pages(t) {
		text := string(must(os.ReadFile(page)))
		for _, at := range codeBlock.FindAllStringSubmatchIndex(text, -1) {
			if text[at[2]:at[3]] == "go" {
				all = append(all, snippet{page, 1 + strings.Count(text[:at[4]], "\n"), text[at[4]:at[5]]})
			}
		}
	}
	return all
}

func (s snippet) isProgram() bool { return strings.HasPrefix(s.code, "package ") }

// declarations returns the snippet as part of a file, in which errors carry their place in the manual.
// Statements go into a function, and the variables that they declare are taken to be used later.
func (s snippet) declarations(t *testing.T) string {
	placed := fmt.Sprintf("\n//line %s:%d\n%s", s.page, s.line, s.code)
	if strings.HasPrefix(s.code, "func ") {
		return placed
	}
	function, err := parser.ParseExpr("func() {" + placed + "}")
	if err != nil {
		t.Fatal(err)
	}
	for _, statement := range function.(*ast.FuncLit).Body.List {
		if assignment, ok := statement.(*ast.AssignStmt); ok && assignment.Tok == token.DEFINE {
			for _, variable := range assignment.Lhs {
				if name := variable.(*ast.Ident).Name; name != "_" {
					placed += "_ = " + name + "\n"
				}
			}
		}
	}
	return "\nfunc _() error {" + placed + "return nil\n}\n"
}

// goWith runs a go command on one source file. An overlay puts the file in this module, so that it can import the
// module's dependencies.
func goWith(t *testing.T, name, source string, command ...string) string {
	t.Helper()
	dir := t.TempDir()
	file, overlay := filepath.Join(dir, name), filepath.Join(dir, "overlay.json")
	seenAs := must(filepath.Abs(filepath.Join("testdata", name)))
	must(0, os.WriteFile(file, []byte(source), 0o600))
	must(0, os.WriteFile(overlay, must(json.Marshal(map[string]map[string]string{"Replace": {seenAs: file}})), 0o600))
	out, err := exec.Command("go", append(command, "-overlay", overlay, seenAs)...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return string(out)
}

func TestSnippetsCompileAndTheirTestsPass(t *testing.T) {
	t.Parallel()
	source := string(must(os.ReadFile("testdata/prelude.txt")))
	for _, s := range snippets(t) {
		if formatted, err := format.Source([]byte(s.code)); err == nil && string(formatted) != s.code {
			t.Errorf("%s:%d: gofmt would make it:\n%s", s.page, s.line, formatted)
		}
		if !s.isProgram() {
			source += s.declarations(t)
		}
	}
	if out := goWith(t, "snippets_test.go", source, "test", "-v", "-vet=off"); !strings.Contains(out, "--- PASS") {
		t.Errorf("no test has run:\n%s", out)
	}
}
