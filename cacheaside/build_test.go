package cacheaside_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// meaning stands for what differs between the code of two builds.
var meaning = int64(len(os.Getenv("MEANING")))

type hookedItem struct{ ID, Stock int64 }

func (hookedItem) TableName() string { return "items" }

func (h *hookedItem) AfterFind(*gorm.DB) error {
	h.Stock = meaning
	return nil
}

// computeInEachWay returns what three lookups have computed, and the loads of two reads that no code shapes.
func computeInEachWay(t *testing.T, dsn, redisAddr string) string {
	db := testutil.Connect(t, sqlite.Open(dsn), gorm.Config{})
	cache := cachetest.Open(t, db, testutil.Client(t, redisAddr), defaults)
	query := must(cacheaside.Query(cache, "query", func(tx *gorm.DB, id int64) (int64, error) {
		return stockIn(tx, id) * meaning, nil
	}, plain))
	function := must(cacheaside.Func(cache, "func", func(context.Context, int64) (int64, error) {
		return meaning, nil
	}, plain))
	hooked := must(cacheaside.ByID[hookedItem, int64](cache, plain))
	n, s := node{must(cacheaside.ByID[item, int64](cache, plain)), db, cache}, scoped{cache.Scope(plain).On(db), cache}
	cachetest.Ready(t, cache)
	n.stock(1)
	s.stock(1)
	ctx := t.Context()
	return fmt.Sprint("computed ", must(query.Get(ctx, 1)), must(function.Get(ctx, 1)), must(hooked.Get(ctx, 1)).Stock,
		"; loaded ", n.Stats().Loads, s.stats().Loads)
}

func TestAnotherBuildComputesItsOwnValues(t *testing.T) {
	t.Parallel()
	if os.Getenv("MEANING") != "" {
		t.Log(computeInEachWay(t, os.Getenv("DSN"), os.Getenv("REDIS")))
		return
	}
	w := onRedis(t, 1)
	dsn, addr := w.connect().(*sqlite.Dialector).DSN, w.redis.Options().Addr
	computeInEachWay(t, dsn, addr)

	same, other := must(os.Executable()), filepath.Join(t.TempDir(), "other")
	check(t, os.WriteFile(other, append(must(os.ReadFile(same)), 0), 0o700))
	for build, wanted := range map[string]string{
		same:  "computed 0 0 0; loaded 0 0",
		other: "computed 3 3 3; loaded 0 0",
	} {
		process := exec.CommandContext(t.Context(), build, "-test.v", "-test.run", t.Name())
		process.Env = append(os.Environ(), "MEANING=new", "DSN="+dsn, "REDIS="+addr)
		if output, err := process.CombinedOutput(); err != nil || !strings.Contains(string(output), wanted) {
			t.Errorf("want %q; got %v, %s", wanted, err, output)
		}
	}
}
