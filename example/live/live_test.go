package live

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/example/burst"
	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/ratelimit"
)

const (
	adminToken = "token"
	ipLimit    = 10
	banAfter   = 20
)

// withShop runs a test on a simulated clock, against a shop in process that has the page mounted.
func withShop(t *testing.T, test func(t *testing.T, s *shop.Shop)) {
	synctest.Test(t, func(t *testing.T) {
		s, err := shop.New(t.Context(), shop.Config{
			DBFile: filepath.Join(t.TempDir(), "shop.db"), Products: 20, TTL: time.Minute,
			IPLimit: ratelimit.PerHour(ipLimit), UserLimit: ratelimit.PerHour(1), BanAfter: banAfter,
			AdminToken: adminToken, Logger: testutil.Quiet,
		})
		if err != nil {
			t.Fatal(err)
		}
		defer s.Close()
		Mount(t.Context(), s)
		test(t, s)
	})
}

func do(s *shop.Shop, method, path, token string) *httptest.ResponseRecorder {
	request := httptest.NewRequest(method, path, nil)
	request.Header.Set("Authorization", "Bearer "+token)
	response := httptest.NewRecorder()
	s.Router.ServeHTTP(response, request)
	return response
}

func TestPageInlinesEveryFileAndItsPolicyAllowsThem(t *testing.T) {
	withShop(t, func(t *testing.T, s *shop.Shop) {
		response := do(s, http.MethodGet, "/", "")
		policy := response.Header().Get("Content-Security-Policy")
		for tag, pattern := range map[string]string{"style": "*.css", "script": "*.js"} {
			_, rest, _ := strings.Cut(response.Body.String(), "<"+tag+">")
			inline, _, _ := strings.Cut(rest, "</"+tag+">")
			names, _ := fs.Glob(files, pattern)
			for _, name := range names {
				if !strings.Contains(inline, text(name)) {
					t.Errorf("the page lacks %s", name)
				}
			}
			sum := sha256.Sum256([]byte(inline))
			want := tag + "-src 'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
			if !strings.Contains(policy, want) {
				t.Errorf("the policy %q lacks %s", policy, want)
			}
		}
	})
}

func TestBurstNeedsTheAdminToken(t *testing.T) {
	withShop(t, func(t *testing.T, s *shop.Shop) {
		if code := do(s, http.MethodPost, "/admin/bursts/flood", "user-1").Code; code != http.StatusUnauthorized {
			t.Errorf("got %d", code)
		}
	})
}

func TestFloodBansItsOwnClientAndNotTheViewer(t *testing.T) {
	withShop(t, func(t *testing.T, s *shop.Shop) {
		body := do(s, http.MethodPost, "/admin/bursts/flood", adminToken).Body
		var got result
		if err := json.Unmarshal(body.Bytes(), &got); err != nil {
			t.Fatalf("%v in %s", err, body)
		}
		const refused = burst.Requests - ipLimit
		if got.Refused != refused || got.Layers["ban"] == 0 || got.Layers["ban"]+got.Layers["limit"] != refused {
			t.Errorf("want %d refused, by the limit and then by a ban: %s", refused, body)
		}
		if code := do(s, http.MethodGet, "/products/1", "").Code; code != http.StatusOK {
			t.Errorf("the viewer got %d", code)
		}
	})
}

func TestOnlyOneBurstRunsAtATime(t *testing.T) {
	withShop(t, func(t *testing.T, s *shop.Shop) {
		first := make(chan int, 1)
		go func() { first <- do(s, http.MethodPost, "/admin/bursts/flood", adminToken).Code }()
		synctest.Wait()
		if code := do(s, http.MethodPost, "/admin/bursts/hot", adminToken).Code; code != http.StatusConflict {
			t.Errorf("the second burst got %d", code)
		}
		if code := <-first; code != http.StatusOK {
			t.Errorf("the first burst got %d", code)
		}
	})
}
