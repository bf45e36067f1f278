package cachetest

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/middleware/pagecache"
)

func init() { gin.SetMode(gin.TestMode) } // in debug mode Gin prints each route

// failureKey is the context key of an *error, in which a request's handlers report their failure.
type failureKey struct{}

// pageOfItem returns a function that reads an item by way of a cached response.
func (in *Instance) pageOfItem(policy cacheaside.Policy) func(context.Context, int64) (Item, error) {
	router := gin.New()
	reportFailure := func(c *gin.Context) {
		c.Next()
		if last := c.Errors.Last(); last != nil {
			*c.Request.Context().Value(failureKey{}).(*error) = last.Err
		}
	}
	router.GET("/:sku", reportFailure, pagecache.New(in.Cache).Public(policy), func(c *gin.Context) {
		var items []Item
		if err := in.DB.WithContext(c.Request.Context()).Find(&items, "sku = ?", c.Param("sku")).Error; err != nil {
			_ = c.AbortWithError(http.StatusInternalServerError, err) // which returns its argument
		} else if len(items) == 0 {
			c.Status(http.StatusNotFound)
		} else {
			c.JSON(http.StatusOK, items[0])
		}
	})
	return func(ctx context.Context, id int64) (item Item, err error) {
		ctx, response := context.WithValue(ctx, failureKey{}, &err), httptest.NewRecorder()
		router.ServeHTTP(response, httptest.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprint("/", SKU(id)), nil))
		switch {
		case err != nil:
		case response.Code == http.StatusNotFound:
			err = gorm.ErrRecordNotFound
		default:
			err = json.Unmarshal(response.Body.Bytes(), &item)
		}
		return item, err
	}
}
