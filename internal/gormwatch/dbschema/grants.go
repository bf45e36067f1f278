package dbschema

import (
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// MySQL shows a role only the objects that it has rights to, and does not say that there are more.
// So the role's grants are read, to tell what the Schema may lack.

// grant is one line of SHOW GRANTS.
type grant struct {
	privileges      []string
	database, table string // database is a pattern for path.Match; "*" stands for all
}

var (
	grantLine   = regexp.MustCompile("^GRANT (.+) ON (\\*|[`\"].+[`\"])\\.(\\*|[`\"].+?[`\"]) TO ")
	likeToMatch = strings.NewReplacer(`\_`, "_", `\%`, "%", "_", "?", "%", "*")
)

func parseGrants(lines []string) (grants []grant) {
	unquote := func(name string) string { return strings.Trim(name, "`\"") }
	for _, line := range lines {
		if parts := grantLine.FindStringSubmatch(line); parts != nil {
			grants = append(grants, grant{
				privileges: strings.Split(parts[1], ", "),
				database:   likeToMatch.Replace(unquote(parts[2])),
				table:      unquote(parts[3]),
			})
		}
	}
	return grants
}

// noteGrants records what a role with these grants may not see of a database, and which grants it lacks.
func (s *Schema) noteGrants(grants []grant, database string) {
	has := func(privilege, table string) bool {
		return slices.ContainsFunc(grants, func(g grant) bool {
			covers, _ := path.Match(g.database, database) // false for a malformed pattern
			gives := slices.Contains(g.privileges, privilege) || slices.Contains(g.privileges, "ALL PRIVILEGES")
			return covers && gives && (g.table == "*" || g.table == table)
		})
	}
	s.SeesOnlySomeTables = !has("SELECT", "*")
	s.seesOnlySomeRoutines = !has("EXECUTE", "*")
	callsUnknown := func(g trigger) bool { return s.callsUnknown(&g.body) }
	missing := map[string]bool{}
	for t := range s.all() {
		if t.Schema == database && t.Kind != View && !has("TRIGGER", t.Name) {
			missing["TRIGGER"] = true
		}
		if s.seesOnlySomeRoutines && slices.ContainsFunc(t.triggers, callsUnknown) {
			missing["EXECUTE"] = true
		}
	}
	for _, privilege := range slices.Sorted(maps.Keys(missing)) {
		s.MissingGrants = append(s.MissingGrants, privilege+" ON "+sqlscan.MySQL.Quote(database)+".*")
	}
}
