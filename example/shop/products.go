package shop

import (
	"errors"
	"net/http"
	"strconv"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"
	"gorm.io/gorm/clause"
)

const maxBody = 64 << 10

var errSoldOut = errors.New("sold out")

func (s *Shop) getProduct(c *gin.Context) {
	if id, ok := productID(c); ok {
		product, err := s.ByID.Get(c.Request.Context(), id)
		respond(c, http.StatusOK, product, err)
	}
}

func (s *Shop) getProductBySKU(c *gin.Context) {
	product, err := s.bySKU.Get(c.Request.Context(), c.Param("sku"))
	respond(c, http.StatusOK, product, err)
}

func (s *Shop) listProducts(c *gin.Context) {
	shelf, err := s.shelves.Get(c.Request.Context(), c.Query("category"))
	respond(c, http.StatusOK, shelf, err)
}

func (s *Shop) searchProducts(c *gin.Context) {
	found, err := Search(s.db(c).Scopes(s.searches), c.Query("q"))
	respond(c, http.StatusOK, found, err)
}

// Search returns the first 20 products whose names contain a text. Clients seldom search for the same text, so a
// cache would not help.
func Search(db *gorm.DB, text string) (found []Product, err error) {
	err = db.Where("instr(name, ?) > 0", text).Order("id").Limit(20).Find(&found).Error
	return found, err
}

func (s *Shop) buyProduct(c *gin.Context) {
	id, ok := productID(c)
	if !ok {
		return
	}
	// The cache turns away ids that do not exist. Stock is for the database to decide.
	product, err := s.ByID.Get(c.Request.Context(), id)
	if err == nil {
		err = s.db(c).Transaction(func(tx *gorm.DB) error {
			sale := tx.Model(&product).Clauses(clause.Returning{}).
				Where("stock > 0").Update("stock", gorm.Expr("stock - 1"))
			if sale.Error == nil && sale.RowsAffected == 0 {
				return errSoldOut
			}
			return sale.Error
		})
	}
	respond(c, http.StatusOK, product, err)
}

func (s *Shop) createProduct(c *gin.Context) {
	var body struct {
		ID       int64  `json:"id" binding:"min=0"`
		SKU      string `json:"sku" binding:"required,max=200"`
		Name     string `json:"name"`
		Category string `json:"category"`
		Price    int64  `json:"price" binding:"min=0"`
		Stock    int64  `json:"stock" binding:"min=0"`
	}
	if bind(c, &body) {
		product := Product(body)
		err := s.db(c).Create(&product).Error
		respond(c, http.StatusCreated, product, err)
	}
}

func (s *Shop) updateProduct(c *gin.Context) {
	// GORM leaves out the fields that are nil, and writes the others even if zero.
	var patch struct {
		SKU      *string `json:"sku" binding:"omitempty,min=1,max=200"`
		Name     *string `json:"name"`
		Category *string `json:"category"`
		Price    *int64  `json:"price" binding:"omitempty,min=0"`
		Stock    *int64  `json:"stock" binding:"omitempty,min=0"`
	}
	id, ok := productID(c)
	if !ok {
		return
	}
	if !bind(c, &patch) {
		return
	}
	var product Product
	err := s.db(c).Model(&Product{}).Where("id = ?", id).Updates(patch).Error
	if err == nil {
		product, err = s.ByID.Get(c.Request.Context(), id)
	}
	respond(c, http.StatusOK, product, err)
}

func (s *Shop) deleteProduct(c *gin.Context) {
	id, ok := productID(c)
	if !ok {
		return
	}
	result := s.db(c).Where("id = ?", id).Delete(&Product{})
	switch {
	case result.Error != nil:
		failWith(c, result.Error)
	case result.RowsAffected == 0:
		failWith(c, gorm.ErrRecordNotFound)
	default:
		c.Status(http.StatusNoContent)
	}
}

// productID returns the id in the path. If that is not an integer, it answers with 400 and reports false.
func productID(c *gin.Context) (int64, bool) {
	id, err := strconv.ParseInt(c.Param("id"), 10, 64)
	if err != nil {
		fail(c, http.StatusBadRequest, "the id must be an integer")
	}
	return id, err == nil
}

// bind decodes and validates the request's JSON body. If that fails, it answers the request and reports false.
func bind[T any](c *gin.Context, into *T) bool {
	c.Request.Body = http.MaxBytesReader(c.Writer, c.Request.Body, maxBody)
	err := c.ShouldBindJSON(into)
	if errors.As(err, new(*http.MaxBytesError)) {
		fail(c, http.StatusRequestEntityTooLarge, "the body is over 64 KiB")
	} else if err != nil {
		fail(c, http.StatusBadRequest, "body: "+err.Error())
	}
	return err == nil
}
