package blacklist

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/ginshield/ginshield/internal/blocklist"
)

// Subscription imports a list from a URL or a file at intervals. When a fetch is due, one instance
// makes it, and the other instances get the list through Redis. A fetch that fails keeps the old
// list, is tried again sooner than Every, and shows in Stats.
//
// Requests are conditional, and a file is read only if its time or size has changed. While Redis is down nobody
// fetches, except an instance that has no copy of the list.
type Subscription struct {
	// Source names the list, as in ImportOptions.
	Source string

	// URL is an http or https address. Set exactly one of URL and File.
	URL string
	// Header is sent with each request, for example to carry an API key. It is also sent after a
	// redirect. Default: none.
	Header http.Header
	// Client makes the requests. Default: http.DefaultClient.
	Client *http.Client

	// File is a path that every instance can read.
	File string

	// Every is the time from one fetch to the next. Default: 1 hour.
	Every time.Duration
	// Timeout bounds a download. Default: 1 minute.
	Timeout time.Duration
	// MaxBytes is the largest size of the list's text. Default, and the highest value allowed: 128 MiB.
	MaxBytes int64
	// MaxShrink is the share of its entries that a list may lose in one fetch. A fetch that loses
	// more fails, since the list may have been cut short. With 1, a list may lose all entries but
	// one. Default: 0.5.
	MaxShrink float64
}

// resolve fills in the defaults and checks the result.
func (s Subscription) resolve() (Subscription, error) {
	s.Header = s.Header.Clone()
	s.Client = cmp.Or(s.Client, http.DefaultClient)
	s.Every = cmp.Or(s.Every, time.Hour)
	s.Timeout = cmp.Or(s.Timeout, time.Minute)
	s.MaxBytes = cmp.Or(s.MaxBytes, blocklist.MaxBytes)
	s.MaxShrink = cmp.Or(s.MaxShrink, 0.5)
	switch {
	case (s.URL == "") == (s.File == ""):
		return s, errors.New("set one of URL and File")
	case s.URL != "" && !isHTTP(s.URL):
		return s, errors.New("URL is not an http or https address") // not quoted, since it may hold an API key
	case min(s.Every, s.Timeout) < time.Millisecond:
		return s, fmt.Errorf("both Every %v and Timeout %v must be at least 1ms", s.Every, s.Timeout)
	case s.MaxBytes < 0 || s.MaxBytes > blocklist.MaxBytes:
		return s, fmt.Errorf("MaxBytes %d must be between 1 and %d", s.MaxBytes, blocklist.MaxBytes)
	case !(s.MaxShrink > 0 && s.MaxShrink <= 1):
		return s, fmt.Errorf("MaxShrink %v must be between 0 and 1", s.MaxShrink)
	}
	return s, checkSource(s.Source)
}

func isHTTP(address string) bool {
	u, err := url.Parse(address)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Host != ""
}

func (s Subscription) origin() blocklist.Origin {
	return blocklist.Origin{URL: s.URL, Header: s.Header, Client: s.Client, File: s.File, MaxBytes: s.MaxBytes}
}
