// Package upgrade deploys the present example shop over that of the last release, one instance at a time.
package upgrade

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const admin = testutil.AdminToken

type instance struct {
	testutil.Shop
	t *testing.T
}

func (in instance) expect(route, token, body string, status int, contains string) {
	in.t.Helper()
	got, response := in.Do(route, token, body)
	if got != status || !strings.Contains(response, contains) {
		in.t.Errorf("%s: got %d %s, want %d with %s", route, got, response, status, contains)
	}
}

func (in instance) queries() int64 {
	var stats struct {
		Queries int64 `json:"db_queries"`
	}
	_, body := in.Do("GET /admin/stats", admin, "")
	cachetest.Check(in.t, json.Unmarshal([]byte(body), &stats))
	return stats.Queries
}

// caches reports whether the second of two equal requests spares the database.
func (in instance) caches() bool {
	in.Do("GET /products/50", "", "")
	before := in.queries()
	in.Do("GET /products/50", "", "")
	return in.queries() == before
}

// write changes product 1 and adds another through a writer, and reads both on some instances before and after.
func write(step int, writer instance, readers ...instance) {
	name, newID := fmt.Sprint("step-", step), 1000+step
	paths := []string{
		"/products/1",
		"/products/sku/SKU-000001",
		"/products?category=" + name,
		fmt.Sprint("/products/", newID),
	}
	time.Sleep(1500 * time.Millisecond) // in which the release builds its filters again
	for _, reader := range readers {
		for _, path := range paths {
			reader.Do("GET "+path, "", "")
		}
	}
	writer.expect("PATCH /products/1", admin, fmt.Sprintf(`{"category": %q}`, name), http.StatusOK, "")
	writer.expect("POST /products", admin, fmt.Sprintf(`{"id": %d, "sku": %q}`, newID, name), http.StatusCreated, "")
	for _, reader := range readers {
		for _, path := range paths {
			reader.expect("GET "+path, "", "", http.StatusOK, name)
		}
	}
}

// starter starts one build of the shop.
type starter = func(flags ...string) testutil.Shop

func TestRollingDeploy(t *testing.T) {
	startOld := testutil.BuildShop(t, servers.CheckOutRelease(t))
	startNew := testutil.BuildShop(t, testutil.ModuleDir(t))
	t.Run("shows no old row and loses no ban", func(t *testing.T) { deployUnderWrites(t, startOld, startNew) })
	t.Run("keeps the usage under overrides", func(t *testing.T) { deployUnderOverrides(t, startOld, startNew) })
}

func deployUnderWrites(t *testing.T, startOld, startNew starter) {
	flags := []string{
		"-db", filepath.Join(t.TempDir(), "shop.db"), "-redis", "redis://" + testutil.Redis(t).Addr,
		"-products", "100", "-ip-limit", "100000/s", "-user-limit", "100000/s",
	}
	old := instance{startOld(flags...), t}
	old.expect("POST /admin/bans", admin, `{"subject": "user:99"}`, http.StatusCreated, "")
	write(1, old, old)
	testutil.Eventually(t, "the release caches", old.caches)

	current := instance{startNew(flags...), t}
	current.expect("GET /me", "user-99", "", http.StatusForbidden, "")
	write(2, old, old, current)
	write(3, current, old, current)
	if current.caches() {
		t.Error("it caches beside another protocol")
	}

	old.Stop(syscall.SIGTERM)
	testutil.Eventually(t, "the present code caches", current.caches)
	write(4, current, current)

	// A rollback is a deploy too.
	old = instance{startOld(flags...), t}
	old.expect("GET /me", "user-99", "", http.StatusForbidden, "")
	write(5, old, old, current)
	write(6, current, old, current)
	current.Stop(syscall.SIGTERM)
	write(7, old, old)

	// The release has run alone, and the entries of the present code are still in Redis.
	old.Stop(syscall.SIGTERM)
	current = instance{startNew(flags...), t}
	write(8, current, current)
	current.expect("GET /products/2", "", "", http.StatusOK, "")
	current.Stop(syscall.SIGTERM)
	old = instance{startOld(flags...), t}
	old.expect("PATCH /products/2", admin, `{"name": "unheard"}`, http.StatusOK, "")
	old.Stop(syscall.SIGTERM)
	instance{startNew(flags...), t}.expect("GET /products/2", "", "", http.StatusOK, "unheard")
}

func deployUnderOverrides(t *testing.T, startOld, startNew starter) {
	flags := []string{
		"-redis", "redis://" + testutil.Redis(t).Addr,
		"-products", "1", "-ip-limit", "100000/s", "-user-limit", "4/d", "-ban-after", "0",
	}
	override := func(in instance, user, limit string) {
		body := fmt.Sprintf(`{"rule": "user", "subject": "user:%s", "limits": [%q]}`, user, limit)
		in.expect("PUT /admin/limits/overrides", admin, body, http.StatusNoContent, "")
	}
	spend := func(in instance, user string, requests int) {
		for range requests {
			in.expect("GET /me", "user-"+user, "", http.StatusOK, "")
		}
	}
	old := instance{startOld(flags...), t}
	for _, user := range []string{"1", "2", "3"} {
		override(old, user, "10/d")
		spend(old, user, 3)
	}
	spend(old, "4", 3)
	old.expect("DELETE /admin/limits/overrides?rule=user&subject=user:3", admin, "", http.StatusNoContent, "")
	old.Stop(syscall.SIGTERM)

	current := instance{startNew(flags...), t}
	override(current, "2", "8/d")
	for user, left := range map[string]int{"1": 7, "2": 5, "3": 1, "4": 1} {
		spend(current, user, left)
		current.expect("GET /me", "user-"+user, "", http.StatusTooManyRequests, "")
	}
	current.Stop(syscall.SIGTERM)
	old = instance{startOld(flags...), t}
	old.expect("GET /admin/limits/overrides", admin, "", http.StatusOK, `"user:2","limits":["8/d"]`)
}
