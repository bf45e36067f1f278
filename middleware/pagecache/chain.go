package pagecache

import (
	"fmt"
	"net/http"
	"reflect"
	"unsafe"

	"github.com/gin-gonic/gin"
)

// The handlers run on a Gin context of their own, which holds nothing of the caller's and can outlive the
// request. Gin's Context.Copy will not do: it keeps the caller's values, and drops the handlers that are
// still to run. Gin offers no other access to those handlers, so this file uses five private fields of its
// Context.
var (
	engineField   = fieldOf[*gin.Engine]("engine")
	handlersField = fieldOf[gin.HandlersChain]("handlers")
	indexField    = fieldOf[int8]("index")
	fullPathField = fieldOf[string]("fullPath")
	sameSiteField = fieldOf[http.SameSite]("sameSite")
)

// errGinChanged is set if this version of Gin lacks one of those fields. Public and Private then panic with
// it.
var errGinChanged error

// field is the offset in gin.Context of a field of type T.
type field[T any] uintptr

// fieldOf finds a field of gin.Context, and sets errGinChanged if there is none of that name and type.
func fieldOf[T any](name string) field[T] {
	f, found := reflect.TypeFor[gin.Context]().FieldByName(name)
	if !found || f.Type != reflect.TypeFor[T]() {
		errGinChanged = fmt.Errorf("version %s of Gin is not supported: its Context has no field %s", gin.Version, name)
	}
	return field[T](f.Offset)
}

// in returns a pointer to the field in c.
func (f field[T]) in(c *gin.Context) *T { return (*T)(unsafe.Add(unsafe.Pointer(c), f)) }

// chain is a route's handlers, and the place that a request has reached among them.
type chain struct {
	engine   *gin.Engine
	handlers gin.HandlersChain
	index    int8
	fullPath string
	sameSite http.SameSite // for the cookies that the handlers set
}

func chainOf(c *gin.Context) chain {
	return chain{
		engine:   *engineField.in(c),
		handlers: *handlersField.in(c),
		index:    *indexField.in(c),
		fullPath: c.FullPath(),
		sameSite: *sameSiteField.in(c),
	}
}

// remaining is the number of handlers that are still to run.
func (ch chain) remaining() int { return len(ch.handlers) - int(ch.index) - 1 }

// newContext returns a new Gin context that writes to w, and whose Next runs the remaining handlers.
func (ch chain) newContext(w http.ResponseWriter) *gin.Context {
	c := gin.CreateTestContextOnly(w, ch.engine) // Gin's only constructor; it has nothing to do with its test mode
	*handlersField.in(c) = ch.handlers
	*indexField.in(c) = ch.index
	*fullPathField.in(c) = ch.fullPath
	*sameSiteField.in(c) = ch.sameSite
	return c
}

// skipHandlers moves a context past its remaining handlers without running them. It aborts the context only
// if the handlers did so when they made the response, so that earlier middlewares get the same IsAborted as
// without the cache.
func skipHandlers(c *gin.Context, haveAborted bool) {
	*indexField.in(c) = int8(len(*handlersField.in(c)))
	if haveAborted {
		c.Abort()
	}
}
