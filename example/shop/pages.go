package shop

import (
	"math"
	"net/http"
	"strconv"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

// The loaders are plain GORM. The cache learns from their SQL which writes concern each entry.

// LoadDetails returns a product with its brand and tags.
func LoadDetails(tx *gorm.DB, id int64) (details Details, err error) {
	inOrder := func(tx *gorm.DB) *gorm.DB { return tx.Order("id") }
	err = tx.Preload("Brand").Preload("Tags", inOrder).Take(&details, id).Error
	return details, err
}

// LoadReviews returns a product's ten latest reviews, with their authors.
func LoadReviews(tx *gorm.DB, id int64) (reviews []Review, err error) {
	err = tx.Joins("Author").Where("product_id = ?", id).Order("reviews.id DESC").Limit(10).Find(&reviews).Error
	return reviews, err
}

// LoadReviewCount returns how many reviews a product has.
func LoadReviewCount(tx *gorm.DB, id int64) (count int64, err error) {
	err = tx.Model(&Review{}).Where("product_id = ?", id).Count(&count).Error
	return count, err
}

// LoadShelf returns the newest products of a category, or of all categories if category is "".
func LoadShelf(tx *gorm.DB, category string) (shelf []Product, err error) {
	if category != "" {
		tx = tx.Where("category = ?", category)
	}
	err = tx.Order("id DESC").Limit(100).Find(&shelf).Error
	return shelf, err
}

// LoadCatalog returns one page of all products. The first page is 1.
func LoadCatalog(tx *gorm.DB, page int) (products []Product, err error) {
	const size = 20
	err = tx.Order("id").Offset(size * (page - 1)).Limit(size).Find(&products).Error
	return products, err
}

// getDetails is on a route whose whole response is cached, so it reads the database itself.
func (s *Shop) getDetails(c *gin.Context) {
	if id, ok := s.existingProductID(c); ok {
		details, err := LoadDetails(s.DB.WithContext(c.Request.Context()), id)
		respond(c, http.StatusOK, details, err)
	}
}

// aboutProduct returns a handler that serves a lookup by a product's id. It checks first that the product exists,
// so that the Bloom filter turns away unknown ids.
func aboutProduct[V any](s *Shop, lookup *cacheaside.Lookup[V, int64]) gin.HandlerFunc {
	return func(c *gin.Context) {
		if id, ok := s.existingProductID(c); ok {
			value, err := lookup.Get(c.Request.Context(), id)
			respond(c, http.StatusOK, value, err)
		}
	}
}

// existingProductID returns the id in the path. If no product has that id, it answers the request and reports
// false.
func (s *Shop) existingProductID(c *gin.Context) (int64, bool) {
	id, ok := productID(c)
	if !ok {
		return 0, false
	}
	_, err := s.ByID.Get(c.Request.Context(), id)
	if err != nil {
		failWith(c, err)
	}
	return id, err == nil
}

func (s *Shop) getCatalog(c *gin.Context) {
	page, err := strconv.Atoi(c.DefaultQuery("page", "1"))
	if err != nil || page < 1 || page > math.MaxUint16 {
		fail(c, http.StatusBadRequest, "the page must be a number from 1 to 65535")
		return
	}
	products, err := s.catalog.Get(c.Request.Context(), page)
	respond(c, http.StatusOK, products, err)
}
