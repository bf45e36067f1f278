package lookup

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
)

const module = "github.com/ginshield/ginshield/"

// libraries are the starts of the functions' names that stand between a program's line and the cache.
var libraries = []string{
	"gorm.io/", "slices.", "runtime.", module + "cacheaside.", module + "internal/cache/", module + "internal/gormwatch",
}

// callSites maps a program counter to its file and line, or to "" in one of the libraries. The program's size bounds it.
var callSites sync.Map

// callSite returns the file and line of the program that has led to this call, or "".
func callSite() string {
	const maxDepth = 96
	var callers [12]uintptr // a few at a time, since each costs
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

func siteAt(pc uintptr) string {
	frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
	inLibrary := slices.ContainsFunc(libraries, func(start string) bool { return strings.HasPrefix(frame.Function, start) })
	if inLibrary || strings.HasSuffix(frame.File, ".gen.go") { // which gorm/gen writes
		return ""
	}
	return fmt.Sprint(frame.File, ":", frame.Line)
}
