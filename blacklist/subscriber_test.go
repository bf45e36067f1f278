package blacklist

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ginshield/ginshield/internal/testutil"
)

const (
	fourEntries = "10.0.0.1\n10.0.0.2\n10.0.0.3\n10.0.0.4\n"
	twoEntries  = "10.0.0.4\n10.0.0.5\n"
	watched     = "10.0.0.1 10.0.0.5"
	hangs       = -1 // in place of a status
)

// publisher serves a list. As a RoundTripper it needs no socket, on which the simulated clock would stand still.
type publisher struct {
	mu      sync.Mutex
	list    string
	status  int
	answers []int
}

func (p *publisher) publish(status int, list string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.status, p.list = status, list
}

func (p *publisher) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	etag, status := fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(p.list))), cmp.Or(p.status, http.StatusOK)
	if r.Header.Get("Key") != "secret" {
		status = http.StatusUnauthorized
	} else if status == http.StatusOK && r.Header.Get("If-None-Match") == etag {
		status = http.StatusNotModified
	}
	p.answers = append(p.answers, status)
	if status != hangs {
		w.Header().Set("ETag", etag)
		w.WriteHeader(status)
		_, _ = io.WriteString(w, p.list)
	}
}

func (p *publisher) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	p.ServeHTTP(w, r)
	if w.Header().Get("ETag") == "" {
		<-r.Context().Done()
		return nil, r.Context().Err()
	}
	return w.Result(), nil
}

// wantAnswers waits, and then checks the answers since the last check.
func (p *publisher) wantAnswers(t *testing.T, wait time.Duration, want string) {
	t.Helper()
	time.Sleep(wait)
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	if got := fmt.Sprint(p.answers); got != want {
		t.Errorf("the publisher answered %s, want %s", got, want)
	}
	p.answers = nil
}

func (p *publisher) options(s Subscription) Options {
	s.Source, s.URL = "drop", cmp.Or(s.URL, "https://lists.invalid/drop?key=secret")
	s.Header, s.Client = http.Header{"Key": {"secret"}}, &http.Client{Transport: p}
	return Options{Subscriptions: []Subscription{s}, Budget: testutil.DefaultBudget}
}

func namesCauseButNoSecret(message, cause string) bool {
	return strings.Contains(message, cause) && !strings.Contains(message, "secret")
}

func TestOneInstanceFetchesForTheFleet(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		p := &publisher{list: fourEntries}
		opts := p.options(Subscription{Every: 4 * time.Second})
		var fleet []*Blacklist
		for range 4 {
			fleet = append(fleet, open(t, connect().Client, opts))
		}
		everywhere := func(want string, failing int) {
			t.Helper()
			for _, b := range fleet {
				wantBanned(t, b, watched, want)
				if b.Stats().FailingSubscriptions != failing {
					t.Errorf("%+v", b.Stats())
				}
			}
		}
		p.wantAnswers(t, 2*time.Second, "[200]")
		everywhere("10.0.0.1", 0)
		p.wantAnswers(t, 4*time.Second, "[304]")

		p.publish(http.StatusBadGateway, "")
		p.wantAnswers(t, 4*time.Second, "[502]")
		fleet[0].Close()
		fleet[0] = open(t, connect().Client, opts)
		p.wantAnswers(t, 0, "[]")
		everywhere("10.0.0.1", 1)

		p.publish(http.StatusOK, twoEntries)
		p.wantAnswers(t, 4*time.Second, "[200]")
		everywhere("10.0.0.5", 0)

		open(t, connect().Client, p.options(Subscription{URL: "https://lists.invalid/moved", Every: 4 * time.Second}))
		p.wantAnswers(t, 0, "[200]")
	})
}

func TestAnotherInstanceTakesOverAFetch(t *testing.T) {
	t.Parallel()
	for name, wait := range map[string]time.Duration{"closed": 0, "cut off": storeTime} {
		t.Run(name, func(t *testing.T) {
			testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
				p, link := &publisher{status: hangs}, connect()
				opts := p.options(Subscription{Timeout: time.Second})
				doomed := open(t, link.Client, opts)
				p.wantAnswers(t, 0, "[-1]")
				survivor := open(t, connect().Client, opts)
				if wait > 0 {
					defer link.Freeze()()
				}
				doomed.Close()
				p.publish(http.StatusOK, fourEntries)
				p.wantAnswers(t, wait, "[]")
				p.wantAnswers(t, 2500*time.Millisecond, "[200]")
				wantBanned(t, survivor, watched, "10.0.0.1")
			})
		})
	}
}

func TestNewInstanceCannotShrinkTheFleetsList(t *testing.T) {
	t.Parallel()
	for name, hide := range map[string]func(t *testing.T, link *testutil.Link) (restore func()){
		"it cannot reach Redis": func(_ *testing.T, link *testutil.Link) func() { return link.Freeze() },
		"Redis is flushed": func(t *testing.T, link *testutil.Link) func() {
			must(link.Client.FlushAll(t.Context()).Result())
			return func() {}
		},
	} {
		t.Run(name, func(t *testing.T) {
			testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
				p, link := &publisher{list: fourEntries}, connect()
				opts := p.options(Subscription{Every: 8 * time.Second})
				old := open(t, connect().Client, opts)
				p.wantAnswers(t, time.Second, "[200]")
				p.publish(http.StatusOK, "10.0.0.5")
				restore := hide(t, link)
				added := open(t, link.Client, opts)
				p.wantAnswers(t, time.Second, "[200]")
				restore()
				time.Sleep(10 * time.Second)
				for _, b := range []*Blacklist{old, added} {
					wantBanned(t, b, watched, "10.0.0.1")
					if !strings.Contains(b.Stats().SubscriptionErrors, "shrunk") {
						t.Errorf("%+v", b.Stats())
					}
				}
			})
		})
	}
}

func TestFirstDownloadIsMaskedOnlyByLaterUnbans(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		p, other := &publisher{list: fourEntries}, open(t, connect().Client, Options{})
		must(0, other.Unban(t.Context(), subject("10.0.0.1")))
		time.Sleep(time.Second)
		b := open(t, connect().Client, p.options(Subscription{}))
		p.wantAnswers(t, time.Second, "[200]")
		must(0, other.Unban(t.Context(), subject("10.0.0.2")))
		time.Sleep(time.Second)
		wantBanned(t, b, "10.0.0.1 10.0.0.2", "10.0.0.1")
		wantBanned(t, other, "10.0.0.1 10.0.0.2", "10.0.0.1")
	})
}

func TestListWhoseChunksAreLostIsFetchedForTheFleet(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		p, rdb := &publisher{list: fourEntries}, connect().Client
		must(rdb.HSet(t.Context(), "ginshield:{bans}:records", "list:drop", "1 1700000000000 list 0 LOST 1").Result())
		open(t, rdb, p.options(Subscription{}))
		p.wantAnswers(t, time.Second, "[200]")
		wantBanned(t, open(t, connect().Client, Options{}), watched, "10.0.0.1")
	})
}

func TestRestartShortensTheWaitAfterFailures(t *testing.T) {
	t.Parallel()
	s := must(newSubscribers(nil, []Subscription{{Source: "a", File: "f"}}))[0]
	before := fetchState{Failures: 9, ChangedAt: s.startedAt.Add(-1)}
	since := fetchState{Failures: 9, ChangedAt: s.startedAt}
	if s.wait(before) != time.Minute || s.wait(since) != time.Hour {
		t.Error(s.wait(before), s.wait(since))
	}
}

func TestWithoutRedisOnlyAnInstanceThatLacksTheListFetches(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		p, link := &publisher{list: fourEntries}, connect()
		opts := p.options(Subscription{Every: 2 * time.Second})
		thaw := link.Freeze()
		cutOff := open(t, link.Client, opts)
		p.wantAnswers(t, 10*time.Second, "[200]")
		wantBanned(t, cutOff, watched, "10.0.0.1")
		thaw()
		p.wantAnswers(t, 1500*time.Millisecond, "[304]")
		wantBanned(t, open(t, connect().Client, Options{}), watched, "10.0.0.1")
	})
}

func TestBadDownloadKeepsTheOldListAndShows(t *testing.T) {
	t.Parallel()
	for cause, bad := range map[string]struct {
		status int
		list   string
	}{
		"404 Not Found":              {http.StatusNotFound, twoEntries},
		"206 Partial Content":        {http.StatusPartialContent, twoEntries},
		"deadline exceeded":          {hangs, ""},
		"no entries":                 {http.StatusOK, "# nothing\n"},
		`line 1: "<html>"`:           {http.StatusOK, "<html>\n" + twoEntries},
		"shrunk from 4 entries to 1": {http.StatusOK, "10.0.0.5\n"},
		"100 bytes":                  {http.StatusOK, strings.Repeat(twoEntries, 10)},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := &publisher{list: fourEntries}
			b := open(t, nil, p.options(Subscription{MaxBytes: 100, Timeout: time.Second}))
			p.wantAnswers(t, 59*time.Minute, "[200]")
			p.publish(bad.status, bad.list)
			// One fetch comes on the hour, and another a minute later.
			p.wantAnswers(t, 2*time.Minute+30*time.Second, fmt.Sprint([]int{bad.status, bad.status}))
			wantBanned(t, b, watched, "10.0.0.1")
			if s := b.Stats(); s.FailingSubscriptions != 1 || !namesCauseButNoSecret(s.SubscriptionErrors, cause) {
				t.Errorf("want %s, got %+v", cause, s)
			}
			p.publish(http.StatusOK, fourEntries)
			p.wantAnswers(t, 2*time.Minute, "[304]")
			s := b.Sources()[0]
			if s.Error != "" || s.Entries != 4 || !s.Subscribed || time.Since(s.FetchedAt) > 2*time.Minute {
				t.Errorf("%+v", s)
			}
		})
	}
}

func TestListThatAnOperatorHasChangedIsFetchedWhole(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		p := &publisher{list: fourEntries}
		b := open(t, nil, p.options(Subscription{}))
		p.wantAnswers(t, time.Minute, "[200]")
		must(0, b.RemoveSource(t.Context(), "drop"))
		p.wantAnswers(t, time.Minute, "[200]")
		wantBanned(t, b, watched, "10.0.0.1")

		// The same entries in another text are not imported again, so an unban holds.
		must(0, b.Unban(t.Context(), subject("10.0.0.1")))
		p.publish(http.StatusOK, "# a new date\n"+fourEntries)
		p.wantAnswers(t, time.Hour, "[200]")
		wantBanned(t, b, watched, "")
	})
}

func TestSubscriptionToAFile(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		file := filepath.Join(t.TempDir(), "list")
		b := open(t, nil, Options{Subscriptions: []Subscription{{Source: "local", File: file, Every: time.Minute}}})
		synctest.Wait()
		if !strings.Contains(b.Stats().SubscriptionErrors, "no such file") {
			t.Errorf("%+v", b.Stats())
		}
		for _, step := range [][2]string{{fourEntries, "10.0.0.1"}, {"", "10.0.0.1"}, {twoEntries, "10.0.0.5"}} {
			must(0, os.WriteFile(file, []byte(step[0]), 0o600))
			time.Sleep(62 * time.Second)
			wantBanned(t, b, watched, step[1])
		}
	})
}

func TestSubscriptionOverHTTP(t *testing.T) {
	t.Parallel()
	p := &publisher{list: fourEntries}
	server := httptest.NewServer(p)
	defer server.Close()
	b := open(t, testutil.Client(t, testutil.AnyRedis(t)), Options{
		Subscriptions: []Subscription{
			{Source: "drop", URL: server.URL, Header: http.Header{"Key": {"secret"}}, Every: 50 * time.Millisecond},
		},
	})
	defer b.Close()
	awaitBanned(t, b, watched, "10.0.0.1")
	p.publish(http.StatusOK, twoEntries)
	awaitBanned(t, b, watched, "10.0.0.5")
}

func TestBadSubscriptionFailsAtStartUp(t *testing.T) {
	t.Parallel()
	for cause, subscriptions := range map[string][]Subscription{
		"one of URL and File": {{Source: "a"}},
		"http or https":       {{Source: "a", URL: "lists.invalid/?key=secret"}},
		`source ""`:           {{File: "f"}},
		"Every -1s":           {{Source: "a", File: "f", Every: -time.Second}},
		"MaxShrink 50":        {{Source: "a", File: "f", MaxShrink: 50}},
		"MaxBytes -1":         {{Source: "a", File: "f", MaxBytes: -1}},
		"the same Source":     {{Source: "a", File: "f"}, {Source: "a", File: "g"}},
	} {
		_, err := New(nil, Options{Subscriptions: subscriptions})
		if err == nil || !namesCauseButNoSecret(err.Error(), cause) {
			t.Errorf("want %s, got %v", cause, err)
		}
	}
}
