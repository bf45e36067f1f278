package middleware

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/blocklist"
)

// source returns the name of the imported list that the query means.
func source(c *gin.Context) string { return cmp.Or(c.Query("source"), "default") }

func (g *Guard) listSources(c *gin.Context) {
	c.JSON(http.StatusOK, map[string][]blacklist.SourceStatus{"sources": g.bans.Sources()})
}

func (g *Guard) importBans(c *gin.Context) {
	dryRun, err := wantsDryRun(c)
	if c.Request.ContentLength > blocklist.MaxBytes {
		err = blacklist.ErrTooLarge
	}
	if g.failed(c, err) {
		return
	}
	opts := blacklist.ImportOptions{Source: source(c), DryRun: dryRun}
	report, err := g.bans.ImportList(c.Request.Context(), c.Request.Body, opts)
	if g.failed(c, err) {
		return
	}
	imported := report.Entries
	if dryRun {
		imported = 0
	}
	c.JSON(http.StatusOK, struct {
		Imported int  `json:"imported"`
		DryRun   bool `json:"dry_run,omitempty"`
		blacklist.ImportReport
	}{imported, dryRun, report})
}

// wantsDryRun reads the parameter dry_run. It fails for other spellings, such as dryRun, since to ignore them would
// import a list that the operator meant only to try.
func wantsDryRun(c *gin.Context) (dryRun bool, err error) {
	for name, values := range c.Request.URL.Query() {
		if !strings.HasPrefix(strings.ToLower(name), "dry") {
			continue
		}
		dryRun, err = strconv.ParseBool(cmp.Or(values[0], "true"))
		if err != nil || name != "dry_run" {
			return false, fmt.Errorf("%.40q is not dry_run=true or dry_run=false", name+"="+values[0])
		}
	}
	return dryRun, nil
}

func (g *Guard) removeList(c *gin.Context) {
	err := g.bans.RemoveSource(c.Request.Context(), source(c))
	if !g.failed(c, err) {
		c.Status(http.StatusNoContent)
	}
}

func (g *Guard) exportBans(c *gin.Context) {
	c.Header("Content-Type", "text/plain; charset=utf-8")
	if err := g.bans.Export(c.Query("source"), c.Writer); err != nil {
		_ = c.Error(err)
	} else if c.Writer.Size() <= 0 {
		// The notice is a comment, so that the body is still a valid list.
		const notice = "# nothing matched: there are no banned addresses with the source %.80q\n"
		c.String(http.StatusOK, notice, c.Query("source"))
	}
}
