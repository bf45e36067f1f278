// Package page tests the example's live page in a headless Chromium. Each case gets a tab and a shop of its own.
// The cases are listed in TestLivePage, and browser_test.go has the verbs that they use.
package page

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"

	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const admin = testutil.AdminToken

var screenshot = flag.String("screenshot", "", "write a PNG of the page to this file")

func TestLivePage(t *testing.T) {
	browser, start := startBrowser(t), testutil.BuildShop(t, testutil.ModuleDir(t))
	frozenRedis := testutil.Redis(t)
	frozenRedis.Freeze()
	for _, test := range []struct {
		name  string
		run   func(tab)
		flags string
	}{
		{"signing in", signingIn, ""},
		{"bursts", bursts, "-products 2000 -db-delay 20ms -db-pool 4"},
		{"a crowd that times out", crowdThatTimesOut, "-db-delay 350ms -db-pool 1"},
		{"finding a ban", findingABan, ""},
		{"double clicks", doubleClicks, ""},
		{"a resting pointer", restingPointer, ""},
		{"banning and lifting", banningAndLifting, ""},
		{"ambiguous bans", ambiguousBans, ""},
		{"without Redis", withoutRedis, "-redis redis://" + frozenRedis.Addr},
		{"a restarted shop", restartedShop, ""},
		{"a frozen shop", frozenShop, ""},
		{"a phone", onAPhone, ""},
		{"the keyboard", byKeyboard, ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel() // they mostly wait
			s := start(strings.Fields("-products 10 " + test.flags)...)
			defer s.Kill()
			ctx, closeTab := chromedp.NewContext(browser)
			defer closeTab()
			cachetest.Check(t, chromedp.Do(ctx))
			test.run(tab{t, ctx, s})
		})
	}
}

func signingIn(b tab) {
	b.wantStatus("POST /admin/bursts/flood", "", "", 401)
	b.do(chromedp.Navigate("http://" + b.shop.Addr))
	for _, wrong := range []string{"wrong", "пароль 🔑"} {
		b.shows("#login:not([hidden])", "Admin token")
		b.submit("#login", "token", wrong)
		b.shows("#status", "^That token is wrong.$")
		b.shows("#dashboard[hidden]", "Bans")
	}
	b.submit("#login", "token", " "+admin)
	b.shows("#totals", "^0 requests")
	b.shows("#status", "^$")
	b.wantStatus("GET /me", "user-1", "", 200)
	b.shows("#totals", "^1 request,")

	b.do(chromedp.Navigate("about:blank"))
	b.signIn()
	b.wantNone("the token in the address, or something loaded besides data",
		`[location.hash, ...performance.getEntriesByType("resource").map((r) => r.name)]`+
			`.filter((name) => name && !name.startsWith(location.origin + "/admin/"))`)
}

func whole(text string) int64 {
	return cachetest.Must(strconv.ParseInt(strings.ReplaceAll(text, ",", ""), 10, 64))
}

func bursts(b tab) {
	b.signIn()
	for route, status := range map[string]int{
		"GET /me":                    401,
		"GET /products/x":            400,
		"GET /products/2000/details": 200,
		"GET /products/search?q=1":   200,
	} {
		b.wantStatus(route, "", "", status)
	}
	b.wantStatus("PATCH /products/2000", admin, `{"price": 1}`, 200)
	b.wantStatus("GET /products/2000/details", "", "", 200)
	b.shows("#lookups", `details\s+2\s+0.0%\s+first read.1, invalidated \(products\).1`)
	b.shows(`[data-layer="handler"]`, `Such as /me.*\s2$`)

	for _, burst := range []struct{ name, layers string }{
		{"flood", `Ban.*Limit|Limit.*Ban`},
		{"missing", `^Filter`},
		{"mass", `Store`},
		{"crowd", `Shed`},
		{"hot", `^Near cache`},
	} {
		before := statsOf(b)
		b.click(`[data-burst="` + burst.name + `"]`)
		b.shows("#burst-result", "Running")
		result := b.shows("#burst-result",
			`3,000 requests cost ([\d,]+) database quer\w+\. Answered by: (.*)\. Of these requests ([\d,]+) failed`)
		if result[2] != "0" && burst.name != "crowd" { // only a crowd's clients give up, as on a busy machine
			b.t.Errorf("%s: %s failed", burst.name, result[2])
		}
		var sum int64
		for _, count := range regexp.MustCompile(`\d[\d,]*`).FindAllString(result[1], -1) {
			sum += whole(count)
		}
		queries := statsOf(b).DBQueries - before.DBQueries
		if sum != 3000 || whole(result[0]) != queries || !regexp.MustCompile(burst.layers).MatchString(result[1]) {
			b.t.Errorf("%s made %d queries, and the page says %q", burst.name, queries, result)
		}
	}

	b.shows("#totals", "^15,006 requests")
	b.shows("#queries", `instr\(name, \?\) > \? ORDER BY id LIMIT \?\s+products.go:\d+; tables: products`+
		`\s+[\d.,]+.ms\s+0.0.ms\s+0\s+table that is left out.\d+`)
	b.shows("#hot-keys", `^products.id\s+1\s`)
	var sum int64
	const layerCounts = `[...document.querySelectorAll("#layers td:first-of-type")].map((cell) => cell.innerText)`
	for _, count := range eval[[]string](b, layerCounts) {
		sum += whole(count)
	}
	queries := whole(b.shows(`[data-layer="database"]`, `([\d,]+)$`)[0])
	if sum != 15_006 || queries != statsOf(b).DBQueries {
		b.t.Errorf("the layers sum to %d requests, and show %d queries: %+v", sum, queries, statsOf(b))
	}
	b.wantNone("layers that are not explained",
		`[...document.querySelectorAll("#layers th")].map((th) => th.innerText)`+
			`.filter((text) => !/\n.{20}/.test(text))`)
	saveScreenshot(b, "")
	for _, width := range []int64{850, 600, 320} {
		b.do(chromedp.EmulateViewport(width, 700))
		wantToFit(b)
	}
	saveScreenshot(b, ".phone.png")
}

func saveScreenshot(b tab, suffix string) {
	if *screenshot != "" {
		picture := cachetest.Must(chromedp.Run(b.ctx, chromedp.FullScreenshot(100)))
		cachetest.Check(b.t, os.WriteFile(*screenshot+suffix, picture, 0o600))
	}
}

func wantToFit(b tab) {
	b.t.Helper()
	b.wantNone("what sticks out of its card", `[...document.querySelectorAll("main .card *")].filter((e) => {
		const card = e.closest(".card");
		const edge = card.getBoundingClientRect().right - parseFloat(getComputedStyle(card).paddingRight);
		return e.getBoundingClientRect().right > edge;
	}).map((e) => e.outerHTML.slice(0, 80))`)
	b.wantNone("numbers that are split", `[...document.querySelectorAll("td")].filter((cell) => {
		const range = new Range();
		range.selectNodeContents(cell);
		return /^[\d,.%/]+$/.test(cell.innerText) && range.getClientRects().length > 1;
	}).map((cell) => cell.innerText)`)
}

// The burst is started by keyboard, which must keep its focus.
func crowdThatTimesOut(b tab) {
	b.signIn()
	b.focus(`[data-burst="crowd"]`)
	b.do(chromedp.KeyEvent("\r"))
	result := b.shows("#burst-result", `Answered by: (.*)\. Of these requests ([\d,]+) failed`)
	b.wantFocus("Crowd")
	timedOut := statsOf(b).Layers["timed_out"]
	namesTheCause := strings.Contains(result[0], "Timed out") && !strings.Contains(result[0], "No data needed")
	if timedOut == 0 || whole(result[1]) < timedOut || !namesTheCause {
		b.t.Errorf("%d timed out, and the page says %q", timedOut, result)
	}
}

func statsOf(b tab) (stats shop.Stats) {
	_, body := b.shop.Do("GET /admin/stats", admin, "")
	cachetest.Check(b.t, json.Unmarshal([]byte(body), &stats))
	return stats
}

func banUsers(b tab, n int) {
	for i := range n {
		ban := fmt.Sprintf(`{"subject": "user:%d", "reason": "case %[1]d"}`, 100+i)
		b.wantStatus("POST /admin/bans", admin, ban, 201)
	}
}

func findingABan(b tab) {
	banUsers(b, 45)
	addresses := eval[[]string](b, `Array.from({length: 400}, (_, i) => "2001:db8::" + i)`)
	b.wantStatus("POST /admin/bans/import?source=drop", admin, "198.51.100.0/24\n"+strings.Join(addresses, "\n"), 200)
	b.signIn()
	b.shows("#ban-count", "^446 bans, page 1$")
	for _, step := range []struct{ button, first string }{
		{"#next", "user:120"},
		{"#next", "user:140"},
		{"#previous", "user:120"},
	} {
		b.click(step.button)
		b.shows("#bans", "^"+step.first)
	}
	for _, s := range []struct{ subject, reason, kind, count, first string }{
		{" 198.51.100.9", "", "", "1 ban found", `198.51.100.0/24\s+imported from drop`},
		{"nobody", "", "", "0 bans found", "No ban matches"},
		{"198.51.100.", "", "", "1 ban found", "198.51.100.0/24"},
		{"", "CASE 13", "", "10 bans found", "user:130"},
		{"", "", "imported", "401 bans found, page 1", "198.51"},
		{"User:99", "", "", "0 bans found", "No ban matches"},
	} {
		b.submit("#search", "subject", s.subject, "reason", s.reason, "kind", s.kind)
		b.shows("#ban-count", "^"+s.count+"$")
		b.shows("#bans", "^"+s.first)
	}
	b.submit("#search", "subject", "nobody")
	b.shows("#ban-message.error", `^Subject "nobody" is not an address`)
}

// goToPage3 leaves one ban on that page, user:140.
func goToPage3(b tab) {
	b.shows("#ban-count", "^41 bans, page 1$")
	b.click("#next")
	b.shows("#ban-count", "page 2$")
	b.click("#next")
	b.shows("#ban-count", "page 3$")
}

func restartedShop(b tab) {
	banUsers(b, 41)
	b.signIn()
	goToPage3(b)
	b.submit("#ban", "subject", "user:7")
	b.shows("#ban-message", "is banned")
	b.shop.Restart()
	b.shows("#ban-count", "^0 bans$")
	b.shows("#ban-message", "^$")

	// A page also gives way when its last ban ends.
	banUsers(b, 41)
	goToPage3(b)
	b.wantStatus("DELETE /admin/bans?subject=user:140", admin, "", 204)
	b.shows("#ban-count", "^40 bans, page 2$")
}

func restingPointer(b tab) {
	banUsers(b, 20)
	b.signIn()
	b.do(chromedp.EmulateViewport(1100, 1400)) // so that the tables above are in view
	x, y := b.middleOf(`[aria-label="Unban user:101"]`)
	b.do(chromedp.MouseEvent(input.DispatchMouseEventTypeMouseMoved, x, y))
	testutil.Eventually(b.t, "the pointer has come to rest", func() bool {
		return eval[bool](b, "performance.now() > steadyUntil")
	})

	// The row above goes, and the table of queries grows. The page is done with one poll when it shows the next.
	b.wantStatus("DELETE /admin/bans?subject=user:100", admin, "", 204)
	for i, route := range []string{"GET /products/1/details", "GET /products/1/reviews"} {
		b.wantStatus(route, "", "", 200)
		b.shows("#totals", fmt.Sprint("^", i+1, " request"))
	}
	b.do(chromedp.MouseClickXY(x, y))
	b.shows("#ban-message", "^user:101 is no longer banned")
}

func ambiguousBans(b tab) {
	b.signIn()
	b.submit("#ban", "subject", "user:7, user:8")
	b.shows("#ban-message.error", "looks like a list")
	for _, duration := range []string{"d", "1M", "15ms"} {
		b.submit("#ban", "subject", "user:7", "duration", duration)
		b.shows("#ban-message.error", `^Duration "`+duration)
	}
	for _, step := range []struct {
		yes     bool
		message string
		status  int
	}{{false, "^Nothing was banned", 200}, {true, "^0.0.0.0/0 is banned until", 403}} {
		question := b.answer(step.yes, func() { b.submit("#ban", "subject", "0.0.0.0/0", "duration", "1h") })
		if !strings.Contains(question, "0.0.0.0/0 is a very wide network") {
			b.t.Errorf("asked %s", question)
		}
		b.shows("#ban-message:not(.error)", step.message)
		b.wantStatus("GET /me", "user-7", "", step.status)
	}
}

func withoutRedis(b tab) {
	b.signIn()
	b.submit("#ban", "subject", "user:7")
	b.shows("#ban-message:not(.error)", `^user:7 is banned for good\. That holds on this instance`)
	b.shows("#bans", "^user:7")
	b.click(`[aria-label="Unban user:7"]`)
	b.shows("#ban-message:not(.error)", `^user:7 is no longer banned\. That holds on this instance`)
	b.wantStatus("GET /me", "user-7", "", 200)
}

func doubleClicks(b tab) {
	banUsers(b, 5)
	b.signIn()
	for i, secondCount := range []int{2, 1} {
		b.clickTwice("#bans button", secondCount)
		b.shows("#bans", fmt.Sprint("^user:", 101+i))
		b.shows("#ban-count", fmt.Sprint("^", 4-i, " bans"))
	}
	b.fillIn("#ban", "subject", "user:7", "duration", "1h")
	b.clickTwice("#ban button", 2)
	b.shows("#ban-message", "^user:7 is banned until [^.]*.$")
	if s := statsOf(b).Guard.Blacklist; s.ManualMade != 6 || s.Manual != 4 {
		b.t.Errorf("%+v", s)
	}
}

func banningAndLifting(b tab) {
	b.signIn()
	b.submit("#ban", "subject", "nobody")
	b.shows("#ban-message.error", `^Subject "nobody" is not an address, a CIDR or user:<id>\.$`)

	const reason = `<img src=x onerror="window.hacked=1">`
	b.submit("#ban", "subject", "user:7", "reason", reason)
	b.shows("#ban-message:not(.error)", "^user:7 is banned for good")
	b.shows("#bans", `user:7\s+`+regexp.QuoteMeta(reason))
	b.wantNone("markup from a reason", `[...document.images].map((image) => image.src)`)
	b.wantStatus("GET /me", "user-7", "", 403)

	for _, step := range []struct {
		yes           bool
		message, ends string
	}{{false, "stays banned for good", "never"}, {true, "That replaces its ban for good", `\d:\d\d`}} {
		question := b.answer(step.yes, func() { b.submit("#ban", "subject", " USER: 7", "duration", "15m ") })
		if !strings.Contains(question, "user:7 is already banned for good") {
			b.t.Errorf("asked %s", question)
		}
		b.shows("#ban-message", step.message)
		b.shows("#bans", step.ends)
	}
	b.click(`[aria-label="Unban user:7"]`)
	b.shows("#bans", "^Nobody is banned")
	b.wantStatus("GET /me", "user-7", "", 200)

	b.wantStatus("POST /admin/bans", admin, `{"subject": "198.51.100.0/24", "reason": "scraping"}`, 201)
	b.submit("#ban", "subject", "198.51.100.9")
	b.shows("#ban-count", "^2 bans")
	b.click(`[aria-label="Unban 198.51.100.9"]`)
	b.shows("#ban-message",
		`^198.51.100.9 is still banned: 198.51.100.0/24 holds it, and is banned for good \(scraping\)`)

	b.wantStatus("POST /admin/bans/import?source=drop", admin, "198.51.100.0/24", 200)
	b.shows("#bans", "imported from drop")
	question := b.answer(false, func() { b.click(`[aria-label$="imported from drop"]`) })
	if !strings.Contains(question, "(scraping), and for good (imported from drop). Lift all") {
		b.t.Errorf("asked %s", question)
	}
	b.shows("#ban-message", "stays banned")
}

func frozenShop(b tab) {
	b.signIn()
	b.shop.Freeze()
	b.shows("#status", "^The shop is not answering.$")
	b.shows("main.stale", "Bans")
	b.submit("#search")
	b.shows("#ban-message", "not answering")
	b.shop.Thaw()
	b.shows("#ban-message", "^$")
	b.shows("#status", "^$")
	b.shows("main:not(.stale)", "Bans")
}

func onAPhone(b tab) {
	wideBan := `{"subject": "2001:db8:1234:5678:9abc:def0:1234:5678", "duration": "1h", "reason": "` +
		strings.Repeat("long", 200) + `"}`
	b.wantStatus("POST /admin/bans", admin, wideBan, 201)
	b.wantStatus("POST /admin/bans", admin, `{"subject": "198.51.100.200/30"}`, 201)
	b.do(chromedp.EmulateViewport(320, 700))
	b.signIn()
	wantToFit(b)
	b.wantNone("fields without a label", `[...document.querySelectorAll("input, select")]`+
		`.filter((field) => field.labels.length === 0).map((field) => field.name)`)
}

func byKeyboard(b tab) {
	banUsers(b, 3)
	b.signIn()
	b.focus(`[aria-label="Unban user:101"]`)
	b.wantStatus("POST /admin/bans", admin, `{"subject": "192.0.2.1"}`, 201)
	b.shows("#bans", "^192.0.2.1")
	b.wantFocus("Unban user:101")

	b.do(chromedp.KeyEvent("\r"))
	b.shows("#ban-count", "^3 bans")
	b.wantFocus("user:102")
	b.do(chromedp.KeyEvent("\r\t"))
	b.wantFocus("Unban user:102")
	b.wantStatus("GET /me", "user-102", "", 403)
}
