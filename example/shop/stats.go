package shop

import (
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/middleware"
)

// Stats is the body of GET /admin/stats.
type Stats struct {
	Started   time.Time                  `json:"started"` // the counts are since then
	Requests  int64                      `json:"requests"`
	Layers    map[cacheaside.Layer]int64 `json:"layers"` // the same requests, by what answered them
	DBQueries int64                      `json:"db_queries"`
	DBPeak    int64                      `json:"db_peak"` // the most product queries at once
	Guard     middleware.Stats           `json:"guard"`
	Cache     cacheaside.Stats           `json:"cache"`
}

func (s *Shop) stats(c *gin.Context) {
	stats := Stats{Started: s.started, Guard: s.Guard.Stats(), Cache: s.Cache.Stats()}
	stats.Layers, stats.Requests = s.requests.Counts()
	stats.DBQueries, stats.DBPeak = s.DB.Queries()
	c.JSON(http.StatusOK, stats)
}
