package dbschema

import (
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// MySQL shows a role only what it has rights to, and does not say that there is more.

type grant struct {
	privileges      []string
	database, table string // the first is a pattern for path.Match; "*" is all
}

var (
	grantLine   = regexp.MustCompile("^GRANT (.+) ON (\\*|[`\"].+[`\"])\\.(\\*|[`\"].+?[`\"]) TO ")
	likeToMatch = strings.NewReplacer(`\_`, "_", `\%`, "%", "_", "?", "%", "*")
)

func parseGrants(lines []string) (grants []grant) {
	unquote := func(name string) string { return strings.Trim(name, "`\"") }
	for _, line := range lines {
		if parts := grantLine.FindStringSubmatch(line); parts != nil {
			grants = append(grants, grant{strings.Split(parts[1], ", "), likeToMatch.Replace(unquote(parts[2])), unquote(parts[3])})
		}
	}
	return grants
}

func (s *Schema) noteGrants(grants []grant, database string) {
	has := func(privilege, table string) bool {
		return slices.ContainsFunc(grants, func(g grant) bool {
			covers, _ := path.Match(g.database, database) // false for a malformed one
			gives := slices.Contains(g.privileges, privilege) || slices.Contains(g.privileges, "ALL PRIVILEGES")
			return covers && gives && (g.table == "*" || g.table == table)
		})
	}
	s.SeesOnlySomeTables, s.seesOnlySomeRoutines = !has("SELECT", "*"), !has("EXECUTE", "*")
	missing := map[string]bool{}
	for t := range s.all() {
		if t.Schema == database && t.Kind != View && !has("TRIGGER", t.Name) {
			missing["TRIGGER"] = true
		}
		if s.seesOnlySomeRoutines && slices.ContainsFunc(t.triggers, func(g trigger) bool { return s.callsUnknown(&g.body) }) {
			missing["EXECUTE"] = true
		}
	}
	for _, privilege := range slices.Sorted(maps.Keys(missing)) {
		s.MissingGrants = append(s.MissingGrants, privilege+" ON "+sqlscan.MySQL.Quote(database)+".*")
	}
}
