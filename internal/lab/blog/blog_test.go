package blog

import (
	"fmt"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
)

// Each line is a request and a part of its response. A GET is sent twice.
const story = `
	GET /users/1 => 404
	PUT /users {"ID":1,"Name":"ann"} => saved
	PUT /users {"ID":2,"Name":"bob"} => saved
	GET /users/1 => "Name":"ann"
	GET /posts => 200 []
	GET /posts/first => 404
	GET /tags => 200 []
	GET /tags/go/posts => 200 []
	GET /popular => 404
	POST /posts {"Slug":"first","Title":"Hello","AuthorID":1,"Tags":[{"Name":"go"}]} => created
	GET /posts => "Link":"/posts/first"
	GET /posts/first => "Author":{"ID":1,"Name":"ann"},"Tags":[{"ID":1,"Name":"go"}]
	GET /posts?page=1 => 200 []
	GET /search?q=ell => ["first"]
	GET /users/2/posts => 200 []
	POST /posts {"Slug":"second","Title":"Yellow","AuthorID":2,"Tags":[{"Name":"go"},{"Name":"art"}]} => created
	POST /posts {"Slug":"third","Title":"Red","AuthorID":2} => created
	GET /posts?page=1 => "Slug":"first"
	GET /search?q=ell => ["first","second"]
	GET /users/2/posts => "Slug":"third"
	GET /tags => [{"ID":2,"Name":"art"},{"ID":1,"Name":"go"}]
	GET /tags/go/posts => ["first","second"]
	GET /popular => "Slug":"first"
	GET /authors => {"AuthorID":2,"Likes":0}
	POST /posts/second/like => liked
	GET /popular => "Slug":"second"
	GET /authors => {"AuthorID":2,"Likes":1}
	GET /posts/first/comments => 200 []
	GET /posts/first/comments/count => 200 0
	GET /stats => {"comments":0,"users":2}
	POST /posts/first/comments {"UserID":1,"Text":"thanks"} => added
	GET /posts/first/comments => "User":{"ID":1,"Name":"ann"},"Text":"thanks"
	GET /posts/first/comments/count => 200 1
	GET /stats => {"comments":1,"users":2}
	GET /trending => ["first"]
	PUT /users {"ID":1,"Name":"anna"} => saved
	GET /users/1 => anna
	GET /posts/first => anna
	GET /posts/first/comments => anna
	DELETE /posts/first => deleted
	GET /posts/first => 404
	GET /posts/first/comments/count => 200 0
	GET /tags/go/posts => 200 ["second"]`

func TestStory(t *testing.T) {
	gin.SetMode(gin.TestMode)
	app, err := New(filepath.Join(t.TempDir(), "blog"))
	if err != nil {
		t.Fatal(err)
	}
	defer app.Close()
	for line := range strings.Lines(strings.TrimSpace(story)) {
		request, want, _ := strings.Cut(strings.TrimSpace(line), " => ")
		parts := append(strings.Fields(request), "")
		for again := true; ; again = false {
			response := httptest.NewRecorder()
			app.ServeHTTP(response, httptest.NewRequest(parts[0], parts[1], strings.NewReader(parts[2])))
			if got := fmt.Sprint(response.Code, " ", response.Body); !strings.Contains(got, want) {
				t.Errorf("%s: got %s, want %s", request, got, want)
			}
			if !again || parts[0] != "GET" {
				break
			}
		}
	}
}
