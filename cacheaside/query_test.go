package cacheaside_test

import (
	"testing"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
)

func TestQueriesOnSQLite(t *testing.T) { querytest.Run(t, testutil.SQLite, 2) }

func TestQueriesInOtherDeployments(t *testing.T) {
	onMemcached := func(t *testing.T) cacheaside.Options {
		client := memcache.New(testutil.Memcached(t).Addr)
		client.Timeout = testutil.Patient
		return cacheaside.Options{Memcached: client}
	}
	for name, deploy := range map[string]func(t *testing.T) querytest.Deployment{
		"in process": func(*testing.T) querytest.Deployment { return querytest.Deployment{} },
		"near": func(t *testing.T) querytest.Deployment {
			return querytest.Deployment{Redis: testutil.Client(t, testutil.AnyRedis(t)), Near: cacheaside.NearAll}
		},
		"memcached and Redis": func(t *testing.T) querytest.Deployment {
			return querytest.Deployment{Redis: testutil.Client(t, testutil.AnyRedis(t)), Options: onMemcached(t)}
		},
		"memcached alone": func(t *testing.T) querytest.Deployment { return querytest.Deployment{Options: onMemcached(t)} },
	} {
		t.Run(name, func(t *testing.T) {
			d := deploy(t)
			querytest.Precision(t, testutil.SQLite, d)
			querytest.Differential(t, testutil.SQLite, d, 1)
		})
	}
}
