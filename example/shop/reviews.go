package shop

import (
	"fmt"
	"net/http"

	"github.com/gin-gonic/gin"
)

func authorID(c *gin.Context) int64 { return int64(c.GetUint64(userKey)) }

func (s *Shop) createReview(c *gin.Context) {
	var body struct {
		Text string `json:"text" binding:"required,max=2000"`
	}
	id, ok := s.existingProductID(c)
	if !ok {
		return
	}
	if bind(c, &body) {
		// GORM inserts the author too, unless the author exists already.
		author := Author{ID: authorID(c), Name: fmt.Sprint("User ", c.GetUint64(userKey))}
		review := Review{ProductID: id, Author: &author, Text: body.Text}
		err := s.db(c).Create(&review).Error
		review.Author = nil
		respond(c, http.StatusCreated, review, err)
	}
}

func (s *Shop) renameAuthor(c *gin.Context) {
	var body struct {
		Name string `json:"name" binding:"required,max=200"`
	}
	if bind(c, &body) {
		author := Author{ID: authorID(c), Name: body.Name}
		err := s.db(c).Save(&author).Error
		respond(c, http.StatusOK, author, err)
	}
}
