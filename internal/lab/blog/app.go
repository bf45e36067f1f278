// Package blog is an ordinary Gin and GORM app, which knows nothing of ginshield.
// Package adoption patches it to use the cache, and runs its tests again.
package blog

import (
	"errors"
	"net/http"

	"github.com/gin-gonic/gin"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"
)

// App serves the blog.
type App struct {
	*gin.Engine
	db *gorm.DB
}

// New opens the database in a file, and sets up the routes.
func New(file string) (*App, error) {
	db, err := gorm.Open(sqlite.Open(file), &gorm.Config{Logger: logger.Discard})
	if err != nil {
		return nil, err
	}
	if err := db.AutoMigrate(&User{}, &Post{}, &Tag{}, &Comment{}); err != nil {
		return nil, err
	}
	app := &App{Engine: gin.New(), db: db}
	app.addReads()
	app.addWrites()
	return app, nil
}

// Close closes the database.
func (a *App) Close() error {
	pool, err := a.db.DB()
	if err != nil {
		return err
	}
	return pool.Close()
}

func respond[T any](c *gin.Context, body T, err error) {
	switch {
	case errors.Is(err, gorm.ErrRecordNotFound):
		c.Status(http.StatusNotFound)
	case err != nil:
		c.String(http.StatusInternalServerError, "%v", err)
	default:
		c.JSON(http.StatusOK, body)
	}
}
