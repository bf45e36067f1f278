package shop

import (
	"context"
	"errors"
	"log/slog"
	"net/http"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
)

func respond[T any](c *gin.Context, status int, value T, err error) {
	if err != nil {
		failWith(c, err)
		return
	}
	c.JSON(status, value)
}

func failWith(c *gin.Context, err error) {
	switch {
	case errors.Is(err, gorm.ErrRecordNotFound), errors.Is(err, gorm.ErrForeignKeyViolated):
		fail(c, http.StatusNotFound, "there is no such product")
	case errors.Is(err, gorm.ErrDuplicatedKey):
		fail(c, http.StatusConflict, "another product has that sku or id")
	case errors.Is(err, errSoldOut):
		fail(c, http.StatusConflict, "the product is sold out")
	case errors.Is(err, cacheaside.ErrOverloaded),
		errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		c.Header("Retry-After", "1")
		fail(c, http.StatusServiceUnavailable, "the shop is busy")
	default:
		slog.Error("request failed", "route", c.FullPath(), "error", err)
		fail(c, http.StatusInternalServerError, "something went wrong")
	}
}

func fail(c *gin.Context, status int, detail string) {
	c.Header("Content-Type", "application/problem+json")
	c.AbortWithStatusJSON(status, struct {
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
	}{http.StatusText(status), status, detail})
}
