package blocklist

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
)

// ErrUnchanged is returned by Fetch if the list still has the Version that the caller knows.
var ErrUnchanged = errors.New("the list has not changed")

// Version identifies one state of a list, by HTTP's validators. For a file, ETag is made of its
// time and size. The zero Version matches no list.
type Version struct {
	ETag         string `json:"etag,omitempty"`
	LastModified string `json:"last_modified,omitempty"`
}

// Origin is where a list is kept: at a URL, or else in a file.
type Origin struct {
	URL      string
	Header   http.Header
	Client   *http.Client
	File     string
	MaxBytes int64
}

// Fetch reads and parses the list, and returns it with its version. It returns ErrUnchanged if the
// list still has the known version. Its errors leave out the URL, which may hold an API key.
func (o Origin) Fetch(ctx context.Context, known Version) (list List, version Version, err error) {
	if o.URL != "" {
		list, version, err = o.download(ctx, known)
	} else {
		list, version, err = o.readFile(known)
	}
	var withURL *url.Error
	if errors.As(err, &withURL) {
		err = withURL.Err
	}
	if errors.Is(err, ErrTooLarge) {
		err = fmt.Errorf("the list is over %d entries or %d bytes", MaxEntries, o.MaxBytes)
	}
	return list, version, err
}

func (o Origin) download(ctx context.Context, known Version) (List, Version, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, o.URL, nil)
	if err != nil {
		return List{}, Version{}, err
	}
	request.Close = true // the next request is too far off to keep the connection open
	if o.Header != nil {
		request.Header = o.Header.Clone()
	}
	for name, value := range map[string]string{"If-None-Match": known.ETag, "If-Modified-Since": known.LastModified} {
		if value != "" {
			request.Header.Set(name, value)
		}
	}
	response, err := o.Client.Do(request)
	if err != nil {
		return List{}, Version{}, err
	}
	defer response.Body.Close()
	switch status := response.StatusCode; {
	case status == http.StatusNotModified && known != Version{}:
		return List{}, known, ErrUnchanged
	case status != http.StatusOK:
		return List{}, Version{}, fmt.Errorf("the server answered %d %s", status, http.StatusText(status))
	}
	version := Version{ETag: response.Header.Get("ETag"), LastModified: response.Header.Get("Last-Modified")}
	if len(version.ETag)+len(version.LastModified) > 1024 { // too large to store in Redis and on every instance
		version = Version{}
	}
	list, err := parse(response.Body, MaxEntries, o.MaxBytes)
	return list, version, err
}

func (o Origin) readFile(known Version) (List, Version, error) {
	before, err := os.Stat(o.File)
	switch {
	case err != nil:
		return List{}, Version{}, err
	case !before.Mode().IsRegular(): // a pipe could block for good
		return List{}, Version{}, fmt.Errorf("%s is not a regular file", o.File)
	case versionOf(before) == known:
		return List{}, known, ErrUnchanged
	}
	file, err := os.Open(o.File)
	if err != nil {
		return List{}, Version{}, err
	}
	defer file.Close()
	list, err := parse(file, MaxEntries, o.MaxBytes)
	return list, versionOf(before), err
}

func versionOf(file fs.FileInfo) Version {
	return Version{ETag: fmt.Sprint(file.ModTime().UnixNano(), " ", file.Size())}
}
