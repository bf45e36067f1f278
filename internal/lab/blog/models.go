package blog

import (
	"time"

	"gorm.io/gorm"
)

// User writes posts and comments.
type User struct {
	ID   uint
	Name string `gorm:"uniqueIndex"`
}

// Post is an article.
type Post struct {
	ID        uint
	Slug      string `gorm:"uniqueIndex"`
	Title     string
	Likes     int
	AuthorID  uint
	Author    *User     `json:",omitempty"`
	Tags      []Tag     `json:",omitempty" gorm:"many2many:post_tags"`
	Comments  []Comment `json:",omitempty"`
	CreatedAt time.Time `json:"-"`
	Link      string    `gorm:"-"`

	DeletedAt gorm.DeletedAt `json:"-"`
}

// AfterFind fills in the link.
func (p *Post) AfterFind(*gorm.DB) error {
	p.Link = "/posts/" + p.Slug
	return nil
}

// Tag groups posts.
type Tag struct {
	ID   uint
	Name string `gorm:"uniqueIndex"`
}

// Comment answers a post.
type Comment struct {
	ID, PostID, UserID uint
	User               *User `json:",omitempty"`
	Text               string
}
