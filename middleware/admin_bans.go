package middleware

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/duration"
	"github.com/ginshield/ginshield/internal/ipset"
)

const maxPage = 1000

func (g *Guard) listBans(c *gin.Context) {
	q := blacklist.Query{Reason: c.Query("reason"), Kind: blacklist.Kind(c.Query("kind")), Cursor: c.Query("cursor")}
	q.Limit, _ = strconv.Atoi(cmp.Or(c.Query("limit"), "100"))
	if q.Limit < 1 || q.Limit > maxPage {
		problem(c, http.StatusBadRequest, fmt.Sprintf("limit %.40q is not between 1 and %d", c.Query("limit"), maxPage))
		return
	}
	var err error
	q.Subject, err = searchSubject(c)
	if g.failed(c, err) {
		return
	}
	page, err := g.bans.Search(q)
	if g.failed(c, err) {
		return
	}
	c.JSON(http.StatusOK, struct {
		blacklist.Page
		Subject blacklist.Subject `json:"subject,omitzero"` // the query's subject, as it was understood
	}{page, q.Subject})
}

// searchSubject reads the subject of a search, which may also be the start of an address, such as "203.0.113.".
func searchSubject(c *gin.Context) (blacklist.Subject, error) {
	if network, ok := networkStartingWith(c.Query("subject")); ok {
		return network, nil
	}
	return optionalSubject(c)
}

// optionalSubject parses the query's subject. It returns the zero Subject if the query has none.
func optionalSubject(c *gin.Context) (blacklist.Subject, error) {
	if text := c.Query("subject"); strings.TrimSpace(text) != "" {
		return blacklist.ParseSubject(text)
	}
	return blacklist.Subject{}, nil
}

func (g *Guard) addBan(c *gin.Context) {
	body, ok := readBody[struct {
		Subject   string `json:"subject"`
		Duration  string `json:"duration"`
		Reason    string `json:"reason"`
		AllowWide bool   `json:"allow_wide"`
	}](c)
	if !ok {
		return
	}
	subject, subjectErr := blacklist.ParseSubject(body.Subject)
	length, lengthErr := banLength(body.Duration)
	if g.failed(c, cmp.Or(subjectErr, checkNotList(body.Subject), lengthErr)) {
		return
	}
	if ipset.IsVeryWide(subject.Network()) && !body.AllowWide {
		detail := fmt.Sprintf(`%v is a very wide network: to ban all of it, add "allow_wide": true`, subject)
		problem(c, http.StatusUnprocessableEntity, detail)
		return
	}
	ban, err := g.bans.Ban(c.Request.Context(), subject, length, body.Reason)
	if !g.changeFailed(c, err, ban) {
		c.JSON(http.StatusCreated, ban)
	}
}

func banLength(text string) (time.Duration, error) {
	if text == "" {
		return blacklist.Permanent, nil
	}
	length, err := duration.ParseStrict(text)
	if err != nil {
		return 0, fmt.Errorf("%w; give none for a permanent ban", err)
	}
	return length, nil
}

// lifted is the answer to lifting a ban.
type lifted struct {
	StillBannedBy *blacklist.Ban `json:"still_banned_by,omitempty"`
}

func (g *Guard) liftBan(c *gin.Context) {
	subject, err := blacklist.ParseSubject(c.Query("subject"))
	if g.failed(c, err) {
		return
	}
	// A subject that looks like a list is accepted if it has a ban, so that a user with an odd id can be unbanned.
	if err := checkNotList(c.Query("subject")); err != nil && !g.isListed(subject) {
		problem(c, http.StatusBadRequest, err.Error())
		return
	}
	err = g.bans.Unban(c.Request.Context(), subject)
	// An automatic ban of an IPv6 client falls on its network, so to unban the address is to lift that ban too.
	if ban, _ := g.bans.Check(subject); ban.Automatic && subject.Network().IsSingleIP() {
		networkErr := g.bans.Unban(c.Request.Context(), ban.Subject)
		err = cmp.Or(networkErr, err)
	}
	var result lifted
	if wider, banned := g.bans.Check(subject); banned {
		result.StillBannedBy = &wider
	}
	if g.changeFailed(c, err, result) {
		return
	}
	if result.StillBannedBy != nil {
		c.JSON(http.StatusOK, result)
		return
	}
	c.Status(http.StatusNoContent)
}

// isListed reports whether a search finds a ban for the subject. Unlike Blacklist.Check, it ignores the allowlist.
func (g *Guard) isListed(subject blacklist.Subject) bool {
	page, _ := g.bans.Search(blacklist.Query{Subject: subject, Limit: 1}) // the query is valid
	return page.Total > 0
}
