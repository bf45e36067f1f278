package blog

import (
	"strconv"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"
)

func (a *App) addReads() {
	a.GET("/posts", a.listPosts)
	a.GET("/posts/:slug", a.showPost)
	a.GET("/posts/:slug/comments", a.listComments)
	a.GET("/posts/:slug/comments/count", a.countComments)
	a.GET("/search", a.search)
	a.GET("/popular", a.mostLiked)
	a.GET("/trending", a.trending)
	a.GET("/users/:id", a.showUser)
	a.GET("/tags/:name/posts", a.postsWithTag)
	a.GET("/authors", a.likesByAuthor)
	a.GET("/stats", a.stats)
	a.GET("/users/:id/posts", a.postsOfUser)
	a.GET("/tags", a.listTags)
}

func paged(c *gin.Context) func(*gorm.DB) *gorm.DB {
	const size = 2
	page, _ := strconv.Atoi(c.Query("page")) // anything else is the first
	return func(db *gorm.DB) *gorm.DB { return db.Offset(page * size).Limit(size) }
}

// idOf returns a subquery for the post in the path.
func (a *App) idOf(c *gin.Context) *gorm.DB {
	return a.db.Model(&Post{}).Select("id").Where("slug = ?", c.Param("slug"))
}

func (a *App) listPosts(c *gin.Context) {
	var posts []Post
	err := a.db.WithContext(c.Request.Context()).Scopes(paged(c)).Order("id DESC").Find(&posts).Error
	respond(c, posts, err)
}

func (a *App) showPost(c *gin.Context) {
	var post Post
	err := a.db.WithContext(c.Request.Context()).
		Preload("Tags").Joins("Author").First(&post, "slug = ?", c.Param("slug")).Error
	respond(c, post, err)
}

func (a *App) listComments(c *gin.Context) {
	var comments []Comment
	err := a.db.WithContext(c.Request.Context()).
		Preload("User").Where("post_id IN (?)", a.idOf(c)).Order("id").Find(&comments).Error
	respond(c, comments, err)
}

func (a *App) countComments(c *gin.Context) {
	var n int64
	err := a.db.WithContext(c.Request.Context()).Model(&Comment{}).Where("post_id IN (?)", a.idOf(c)).Count(&n).Error
	respond(c, n, err)
}

func (a *App) search(c *gin.Context) {
	var slugs []string
	err := a.db.WithContext(c.Request.Context()).
		Model(&Post{}).Where("title LIKE ?", "%"+c.Query("q")+"%").Order("id").Pluck("slug", &slugs).Error
	respond(c, slugs, err)
}

func (a *App) mostLiked(c *gin.Context) {
	var post Post
	err := a.db.WithContext(c.Request.Context()).Order("likes DESC, id").Take(&post).Error
	respond(c, post, err)
}

func (a *App) trending(c *gin.Context) {
	var slugs []string
	err := a.db.WithContext(c.Request.Context()).Model(&Post{}).Joins("JOIN comments ON post_id = posts.id").
		Where("posts.created_at > datetime('now', '-7 days')").
		Group("posts.id").Order("count(*) DESC, posts.id").Limit(10).Pluck("slug", &slugs).Error
	respond(c, slugs, err)
}

func (a *App) showUser(c *gin.Context) {
	var user User
	err := a.db.WithContext(c.Request.Context()).First(&user, "id = ?", c.Param("id")).Error
	respond(c, user, err)
}

func (a *App) postsWithTag(c *gin.Context) {
	var slugs []string
	err := a.db.WithContext(c.Request.Context()).
		Model(&Post{}).Joins("JOIN post_tags ON post_id = posts.id").Joins("JOIN tags ON tags.id = tag_id").
		Where("tags.name = ?", c.Param("name")).Order("posts.id").Pluck("slug", &slugs).Error
	respond(c, slugs, err)
}

func (a *App) likesByAuthor(c *gin.Context) {
	var rows []struct{ AuthorID, Likes int }
	err := a.db.WithContext(c.Request.Context()).
		Model(&Post{}).Select("author_id, sum(likes) AS likes").Group("author_id").Order("author_id").Scan(&rows).Error
	respond(c, rows, err)
}

func (a *App) stats(c *gin.Context) {
	var totals map[string]any
	err := a.db.WithContext(c.Request.Context()).
		Raw("SELECT (SELECT count(*) FROM users) AS users, (SELECT count(*) FROM comments) AS comments").
		Scan(&totals).Error
	respond(c, totals, err)
}

func (a *App) postsOfUser(c *gin.Context) {
	posts, err := gorm.G[Post](a.db).Where("author_id = ?", c.Param("id")).Order("id").Find(c.Request.Context())
	respond(c, posts, err)
}

func (a *App) listTags(c *gin.Context) {
	tags, err := gorm.G[Tag](a.db).Order("name").Find(c.Request.Context())
	respond(c, tags, err)
}
