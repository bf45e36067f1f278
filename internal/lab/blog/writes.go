package blog

import (
	"github.com/gin-gonic/gin"
	"gorm.io/gorm"
)

func (a *App) addWrites() {
	a.PUT("/users", a.saveUser)
	a.POST("/posts", a.createPost)
	a.DELETE("/posts/:slug", a.deletePost)
	a.POST("/posts/:slug/like", a.like)
	a.POST("/posts/:slug/comments", a.comment)
}

func (a *App) saveUser(c *gin.Context) {
	var user User
	if c.BindJSON(&user) == nil {
		respond(c, "saved", a.db.Save(&user).Error)
	}
}

func (a *App) createPost(c *gin.Context) {
	var post Post
	if c.BindJSON(&post) != nil {
		return
	}
	for i, tag := range post.Tags {
		if err := a.db.FirstOrCreate(&post.Tags[i], Tag{Name: tag.Name}).Error; err != nil {
			respond(c, "", err)
			return
		}
	}
	respond(c, "created", a.db.Create(&post).Error)
}

func (a *App) deletePost(c *gin.Context) {
	respond(c, "deleted", a.db.Delete(&Post{}, "slug = ?", c.Param("slug")).Error)
}

func (a *App) like(c *gin.Context) {
	respond(c, "liked", a.db.Exec("UPDATE posts SET likes = likes + 1 WHERE slug = ?", c.Param("slug")).Error)
}

func (a *App) comment(c *gin.Context) {
	var comment Comment
	if c.BindJSON(&comment) != nil {
		return
	}
	respond(c, "added", a.db.Transaction(func(tx *gorm.DB) error {
		var post Post
		if err := tx.First(&post, "slug = ?", c.Param("slug")).Error; err != nil {
			return err
		}
		return tx.Model(&post).Association("Comments").Append(&comment)
	}))
}
