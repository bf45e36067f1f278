package lookup

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
)

const module = "github.com/ginshield/ginshield/"

// libraries holds the prefixes of the names of the functions that stand between a program's line and the cache.
var libraries = []string{
	"gorm.io/", "slices.", "runtime.",
	module + "cacheaside.", module + "internal/cache/", module + "internal/gormwatch",
}

// callSites maps a program counter to its file and line, or to "" if it is in one of the libraries. The size of the
// program bounds the map.
var callSites sync.Map

// callSite returns, as "file:line", the innermost place on the stack that is in the program's own code, or "".
func callSite() string {
	const maxDepth = 96
	var callers [12]uintptr // a few frames at a time, since each takes time to unwind
	for skip := 3; skip < maxDepth; skip += len(callers) {
		for _, pc := range callers[:runtime.Callers(skip, callers[:])] {
			known, found := callSites.Load(pc)
			if !found {
				known = siteAt(pc)
				callSites.Store(pc, known)
			}
			if site, _ := known.(string); site != "" {
				return site
			}
		}
	}
	return ""
}

// siteAt returns the "file:line" of a program counter, or "" if it is in a library or in generated code.
func siteAt(pc uintptr) string {
	frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
	inLibrary := slices.ContainsFunc(libraries, func(prefix string) bool {
		return strings.HasPrefix(frame.Function, prefix)
	})
	if inLibrary || strings.HasSuffix(frame.File, ".gen.go") { // gorm/gen writes such files
		return ""
	}
	return fmt.Sprint(frame.File, ":", frame.Line)
}
