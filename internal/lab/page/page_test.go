package page

import (
	"context"
	"flag"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var screenshot = flag.String("screenshot", "", "write a PNG of the page to this file")

func TestLivePage(t *testing.T) {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(testutil.Need(t, "chromium", "chromium")),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic", true), chromedp.DisableGPU,
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.WindowSize(1100, 900))
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	shop := testutil.BuildShop(t, testutil.ModuleDir(t))("-db-delay", "5ms")
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	defer cancel()
	ctx, cancel = chromedp.NewContext(ctx)
	defer cancel()

	do := func(steps ...chromedp.Action[chromedp.Void]) {
		t.Helper()
		cachetest.Check(t, chromedp.Do(ctx, steps...))
	}
	holds := func(script string) bool { return cachetest.Must(chromedp.Run(ctx, chromedp.Evaluate[bool](script))) }
	shows := func(id, pattern string) {
		t.Helper()
		testutil.Eventually(t, id+" shows "+pattern, func() bool {
			do(chromedp.Sleep(50 * time.Millisecond))
			text := cachetest.Must(chromedp.Run(ctx, chromedp.Evaluate[string](`document.getElementById("`+id+`").innerText`)))
			return regexp.MustCompile(pattern).MatchString(text)
		})
	}

	do(chromedp.Navigate("http://"+shop.Addr), chromedp.SendKeys("#login input", "wrong\n", chromedp.NodeVisible))
	shows("status", "token is wrong")
	if status, _ := shop.Do("POST /admin/bursts/flood", "", ""); status != 401 || !holds(`document.getElementById("dashboard").hidden`) {
		t.Errorf("without the token the dashboard shows, or a burst got %d", status)
	}

	do(chromedp.Navigate("about:blank"), chromedp.Navigate(regexp.MustCompile(`http://\S+#token=\S+`).FindString(shop.Output())), chromedp.WaitVisible("#chart"))
	for _, b := range []struct{ name, id, pattern string }{
		{"flood", "layers", `Ban\s+[1-9][\d,]+\s+Limit\s+1,0`},
		{"missing", "layers", `Filter\s+[23],\d{3}`},
		{"mass", "layers", `Store\s+[1-9],\d{3}`},
		{"hot", "hot-keys", `products.id\s+1\s`},
	} {
		do(chromedp.Click(`[data-burst="`+b.name+`"]`), chromedp.Sleep(time.Second))
		shows("burst-result", "3,000 requests.* 0 failed")
		shows(b.id, b.pattern)
	}

	const reason = `<img src=x onerror="window.hacked=1">`
	ban := func(subject, duration, reason string) {
		do(chromedp.SetValue("[name=subject]", subject), chromedp.SendKeys("[name=duration]", duration), chromedp.SendKeys("[name=reason]", reason), chromedp.Click("#ban button"))
	}
	ban("user:7", "1h", reason)
	shows("bans", `user:7\s+`+regexp.QuoteMeta(reason))
	if status, _ := shop.Do("GET /me", "user-7", ""); status != 403 || !holds(`!window.hacked && !document.querySelector("img")`) {
		t.Errorf("the user got %d, or the reason ran as markup", status)
	}
	do(chromedp.Click("#bans tr:last-child button"))
	shows("bans", `^198\.[^\n]*\n?$`)
	if status, _ := shop.Do("GET /me", "user-7", ""); status != 200 {
		t.Errorf("after the unban the user got %d", status)
	}
	if *screenshot != "" {
		png := cachetest.Must(chromedp.Run(ctx, chromedp.FullScreenshot(100)))
		cachetest.Check(t, os.WriteFile(*screenshot, png, 0o600))
	}
	ban("nobody", "", "")
	shows("ban-error", `"nobody" is not an address`)
	if !holds(`location.hash === "" && performance.getEntriesByType("resource").every((r) => r.name.startsWith(location.origin + "/admin/"))`) {
		t.Error("the token stayed in the address, or the page loaded something else than its data")
	}
}
