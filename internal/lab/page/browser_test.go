package page

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func startBrowser(t *testing.T) context.Context {
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(testutil.Need(t, "chromium", "chromium")),
		chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic", true), chromedp.DisableGPU,
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.WindowSize(1100, 900))
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	cachetest.Check(t, chromedp.Do(ctx))
	return ctx
}

// tab is a browser's tab, and a shop of its own.
type tab struct {
	t    *testing.T
	ctx  context.Context
	shop testutil.Shop
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, 30*time.Second)
	defer cancel()
	cachetest.Check(b.t, chromedp.Do(ctx, steps...))
}

// click aims at the middle of an element, wherever the page has last drawn it.
func (b tab) click(selector string) {
	b.t.Helper()
	x, y := b.middleOf(selector)
	b.do(chromedp.MouseClickXY(x, y))
}

func (b tab) middleOf(selector string) (x, y float64) {
	at := eval[[]float64](b, fmt.Sprintf(`{
		const target = document.querySelector(%q);
		target.scrollIntoView({ block: "center" });
		const box = target.getBoundingClientRect();
		[box.x + box.width / 2, box.y + box.height / 2];
	}`, selector))
	return at[0], at[1]
}

func (b tab) focus(selector string) {
	eval[bool](b, fmt.Sprintf(`document.querySelector(%q).focus(); true`, selector))
}

func (b tab) wantFocus(want string) {
	b.t.Helper()
	got := eval[string](b, `document.activeElement.ariaLabel ?? document.activeElement.innerText`)
	if !strings.HasPrefix(got, want) {
		b.t.Errorf("the focus is on %.40q, want %q", got, want)
	}
}

func eval[T any](b tab, script string) T {
	return cachetest.Must(chromedp.Run(b.ctx, chromedp.Evaluate[T](script)))
}

// signIn follows the link that the shop prints.
func (b tab) signIn() {
	b.do(chromedp.Navigate(regexp.MustCompile(`http://\S+#token=\S+`).FindString(b.shop.Output())))
	b.shows("#ban-count", "ban")
}

// shows waits for an element's text to match, and returns the pattern's groups.
func (b tab) shows(selector, pattern string) (groups []string) {
	b.t.Helper()
	var text string
	defer func() {
		if groups == nil {
			b.t.Logf("it shows %q", text)
		}
	}()
	testutil.Eventually(b.t, selector+" shows "+pattern, func() bool {
		b.do(chromedp.Sleep(50 * time.Millisecond))
		text = eval[string](b, fmt.Sprintf(`document.querySelector(%q)?.innerText ?? ""`, selector))
		groups = regexp.MustCompile(pattern).FindStringSubmatch(text)
		return groups != nil
	})
	return groups[1:]
}

// wantNone fails if a script finds something, which it returns as an array of strings.
func (b tab) wantNone(what, script string) {
	b.t.Helper()
	if found := eval[[]string](b, script); len(found) > 0 {
		b.t.Errorf("%s: %q", what, found)
	}
}

// fillIn sets a form's fields, which are given as pairs of a name and a value.
func (b tab) fillIn(form string, fields ...string) {
	for i := 0; i < len(fields); i += 2 {
		eval[string](b, fmt.Sprintf(`document.querySelector(%q).elements.%s.value = %q`, form, fields[i], fields[i+1]))
	}
}

func (b tab) submit(form string, fields ...string) {
	b.fillIn(form, fields...)
	b.click(form + " button")
}

// clickTwice clicks one spot twice, with time for the page to change in between. The browser
// counts the second click as 2 if it sees a double click, and else as 1.
func (b tab) clickTwice(selector string, secondCount int) {
	x, y := b.middleOf(selector)
	b.do(
		chromedp.MouseClickXY(x, y),
		chromedp.Sleep(700*time.Millisecond),
		chromedp.MouseClickXY(x, y, chromedp.ClickCount(secondCount)),
	)
}

// answer replies to the question that work makes the page ask, and returns that question.
func (b tab) answer(yes bool, work func()) string {
	questions, asked := chromedp.Events(b.ctx, page.JavascriptDialogOpening), make(chan string, 1)
	go func() {
		for question, err := range questions {
			if err == nil {
				// The page hangs until its dialog is answered.
				reply := page.HandleJavaScriptDialogParams{Accept: yes}
				_, _ = chromedp.Call(b.ctx, page.HandleJavaScriptDialog, reply)
				asked <- question.Message
			}
			return
		}
	}()
	work()
	select {
	case question := <-asked:
		return question
	case <-time.After(testutil.Patient):
		return "nothing"
	}
}

func (b tab) wantStatus(route, token, body string, want int) {
	b.t.Helper()
	if status, response := b.shop.Do(route, token, body); status != want {
		b.t.Errorf("%s: got %d %s, want %d", route, status, response, want)
	}
}
