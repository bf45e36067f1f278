package pagecache

import (
	"fmt"
	"net/http"
	"reflect"
	"unsafe"

	"github.com/gin-gonic/gin"
)

// The handlers run on a Gin context of their own, which holds nothing of the caller's and can outlive the
// request. Gin's Copy will not do: it keeps the caller's values, and drops the handlers that are still to
// run. Gin has no other way to those, so this file uses five private fields of its Context.
var (
	engineField   = fieldOf[*gin.Engine]("engine")
	handlersField = fieldOf[gin.HandlersChain]("handlers")
	indexField    = fieldOf[int8]("index")
	fullPathField = fieldOf[string]("fullPath")
	sameSiteField = fieldOf[http.SameSite]("sameSite")
)

// errGinChanged keeps a middleware from being made if one of those is missing.
var errGinChanged error

// field is the offset of one whose type is T.
type field[T any] uintptr

func fieldOf[T any](name string) field[T] {
	f, found := reflect.TypeFor[gin.Context]().FieldByName(name)
	if !found || f.Type != reflect.TypeFor[T]() {
		errGinChanged = fmt.Errorf("version %s of Gin is not supported: its Context has no field %s", gin.Version, name)
	}
	return field[T](f.Offset)
}

func (f field[T]) in(c *gin.Context) *T { return (*T)(unsafe.Add(unsafe.Pointer(c), f)) }

// chain is a route's handlers, and the place that a request has reached among them.
type chain struct {
	engine   *gin.Engine
	handlers gin.HandlersChain
	index    int8
	fullPath string
	sameSite http.SameSite // of the cookies that they set
}

func chainOf(c *gin.Context) chain {
	return chain{*engineField.in(c), *handlersField.in(c), *indexField.in(c), c.FullPath(), *sameSiteField.in(c)}
}

// remaining is the number of handlers that are still to run.
func (ch chain) remaining() int { return len(ch.handlers) - int(ch.index) - 1 }

// newContext returns one whose Next runs them.
func (ch chain) newContext(w http.ResponseWriter) *gin.Context {
	c := gin.CreateTestContextOnly(w, ch.engine) // Gin's only constructor; it has nothing to do with its test mode
	*handlersField.in(c), *indexField.in(c), *fullPathField.in(c) = ch.handlers, ch.index, ch.fullPath
	*sameSiteField.in(c) = ch.sameSite
	return c
}

// skipHandlers leaves a context as if its handlers had run, so that IsAborted tells the earlier middlewares the same.
func skipHandlers(c *gin.Context, haveAborted bool) {
	*indexField.in(c) = int8(len(*handlersField.in(c)))
	if haveAborted {
		c.Abort()
	}
}
