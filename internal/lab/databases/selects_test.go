package databases

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"reflect"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
)

// selectLog is a connector that lists the SELECTs of the store's rows on all its connections.
type selectLog struct {
	driver  driver.Driver
	dsn     string
	selects []string
}

type contextConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ExecerContext
	driver.QueryerContext
}

type loggedConn struct {
	contextConn
	log *selectLog
}

func (l *selectLog) Driver() driver.Driver { return l.driver }

func (l *selectLog) Connect(context.Context) (driver.Conn, error) {
	conn, err := l.driver.Open(l.dsn)
	if err != nil {
		return nil, err
	}
	return loggedConn{conn.(contextConn), l}, nil
}

func (c loggedConn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	namesWatchedTable := strings.Contains(query, "products") || strings.Contains(query, "reviews")
	if strings.HasPrefix(query, "SELECT") && namesWatchedTable {
		c.log.selects = append(c.log.selects, query)
	}
	return c.contextConn.QueryContext(ctx, query, args)
}

// testAddedSelects counts what a worker's writes cost beside cached queries of products and reviews.
func testAddedSelects(t *testing.T, database cachetest.Database, over func(gorm.ConnPool) gorm.Dialector) {
	s := querytest.NewStore(t, database, querytest.Deployment{}, 20)
	log := &selectLog{
		driver: must(s.Truth.DB()).Driver(),
		dsn:    reflect.ValueOf(s.Connect()).Elem().FieldByName("DSN").String(),
	}
	db := testutil.Connect(t, over(sql.OpenDB(log)), gorm.Config{})
	s.Cache = cachetest.Open(t, db, nil, cacheaside.Options{})
	pages := []querytest.Page{
		s.Page(t, querytest.Raw("SELECT * FROM products WHERE id = 7")),
		s.Page(t, querytest.Raw(
			"SELECT * FROM products WHERE category = 'lamps' AND deleted_at IS NULL ORDER BY price, id LIMIT 5")),
		s.Page(t, querytest.Raw("SELECT * FROM products WHERE brand_id = 2 ORDER BY id")),
		s.Page(t, querytest.Raw("SELECT count(*) FROM reviews WHERE product_id = 7 AND deleted_at IS NULL")),
	}
	for _, c := range []struct {
		write string
		most  int
	}{
		{"UPDATE products SET stock = stock - 1 WHERE id = 7", 0},
		{"UPDATE products SET name = 'x' WHERE id IN (1, 2)", 0},
		{"UPDATE reviews SET body = 'x' WHERE id = 1", 0},
		{"UPDATE tags SET name = 'x'", 0},
		{"UPDATE products SET stock = 0 WHERE price < 50", 1},
		{"UPDATE products SET price = 1 WHERE id = 9", 1},
		{"UPDATE products SET category = 'desks', brand_id = 1 WHERE id = 7", 1},
		{"UPDATE products SET price = price + 1 WHERE category = 'lamps'", 1},
		{"UPDATE reviews SET deleted_at = CURRENT_TIMESTAMP WHERE id = 2", 1},
		{"INSERT INTO products (name) VALUES ('x')", 1},
		{"INSERT INTO reviews (product_id) VALUES (7)", 1},
		{"DELETE FROM authors WHERE id = 4", 1},  // sets null in reviews
		{"DELETE FROM reviews WHERE id = 3", 2},  // and the reviews that answer it
		{"DELETE FROM products WHERE id = 7", 3}, // and its reviews, and those that answer them
	} {
		for _, page := range pages {
			page.Reloads()
		}
		log.selects = nil
		check(t, querytest.Exec(db, c.write))
		if len(log.selects) > c.most {
			t.Errorf("%s adds:\n%s", c.write, strings.Join(log.selects, "\n"))
		}
	}
	if len(log.selects) == 0 {
		t.Error("not even the last cascade was logged")
	}
}
