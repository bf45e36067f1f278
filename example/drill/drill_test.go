package main

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ginshield/ginshield/example/burst"
	"github.com/ginshield/ginshield/example/shop"
)

// report returns the printed report with single spaces, so that tests do not depend on the columns' widths.
func report(all ...comparison) string {
	var out strings.Builder
	printReport(&out, all)
	return strings.Join(strings.Fields(out.String()), " ")
}

func TestReportComparesBothShops(t *testing.T) {
	b := burst.Burst{Title: "request flood", Story: "One address sends all.", Defence: "It is banned."}
	plain := burst.Result{Requests: 3000, Failed: 5, P99: 84 * time.Millisecond}
	shielded := burst.Result{Requests: 3000, Refused: 2700, Failed: 1, P99: 2500 * time.Microsecond}
	got := report(comparison{
		plain:    row{burst: b, Result: plain, queries: 2995, peak: 100},
		shielded: row{burst: b, Result: shielded, queries: 20, peak: 4},
	})
	const want = "served refused failed queries at once p99 wait " +
		"1. Request flood. One address sends all. " +
		"without ginshield 2995 0 5 2995 100 84 ms " +
		"with ginshield 299 2700 1 20 4 2 ms " +
		"Why: It is banned."
	if !strings.Contains(got, want) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestReportNamesThePoolOnlyForACrowd(t *testing.T) {
	const conditions = "The database has 4 connections, and a client gives up after 1s."
	for _, b := range burst.All() {
		if got := report(comparison{plain: row{burst: b}}); strings.Contains(got, conditions) != b.Crowd {
			t.Errorf("%s: %s", b.Name, got)
		}
	}
}

func TestBareShopSendsEveryRequestToTheDatabase(t *testing.T) {
	db, err := shop.OpenDatabase(filepath.Join(t.TempDir(), "shop.db"), 0)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if err := db.Seed(t.Context(), 3); err != nil {
		t.Fatal(err)
	}
	handler := bare(db)
	for _, c := range []struct {
		path     string
		status   int
		contains string
	}{
		{"/products/2", http.StatusOK, `"name":"Product 2"`},
		{"/products/2", http.StatusOK, `"name":"Product 2"`},
		{"/products/4", http.StatusNotFound, ""},
		{"/products/search?q=3", http.StatusOK, `[{"id":3,`},
	} {
		before, _ := db.Queries()
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, c.path, nil))
		after, _ := db.Queries()
		if response.Code != c.status || !strings.Contains(response.Body.String(), c.contains) || after != before+1 {
			t.Errorf("%s: got %d %s after %d queries", c.path, response.Code, response.Body, after-before)
		}
	}
}

func TestRedisURLOfAnotherSchemeStopsTheDrill(t *testing.T) {
	if err := run("nonsense://"); err == nil || !strings.HasPrefix(err.Error(), "-redis: ") {
		t.Errorf("got %v", err)
	}
}
