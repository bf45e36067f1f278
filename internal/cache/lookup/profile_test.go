package lookup

import (
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/ginshield/ginshield/internal/boundedmap"
)

func TestQueriesThatDifferOnlyInValuesShareAProfile(t *testing.T) {
	all := profiles{Map: boundedmap.New[uint64, *profile](maxProfiles), dialect: "sqlite"}
	p := all.of("SELECT * FROM books WHERE id = 1")
	for _, sql := range []string{"SELECT * FROM books WHERE id IN (2,3)", "SELECT * FROM books WHERE id = 4"} {
		if all.of(sql) != p {
			t.Errorf("%s has a profile of its own", sql)
		}
	}
	if got := p.shape(); got != "SELECT * FROM books WHERE id IN (...)" {
		t.Errorf("the profile shows %q, and not the spelling with a list", got)
	}
	if all.of("SELECT * FROM books WHERE author_id = 1") == p {
		t.Error("a query by another column shares the profile")
	}
}

func TestSavedTimeIsWhatReadsWouldHaveTakenLessTheLoads(t *testing.T) {
	var p profile
	p.entries.Store(2)
	p.costs.Store(int64(20 * time.Millisecond)) // so a load takes 10 ms
	p.misses.All.Store(2)
	p.loading.Store(int64(20 * time.Millisecond))
	p.passing.Store(int64(5 * time.Millisecond))
	if got := p.snapshot("books", 8); got.Saved != 80*time.Millisecond || got.Spent != 25*time.Millisecond {
		t.Errorf("8 hits have saved %v, and the rest has taken %v", got.Saved, got.Spent)
	}
	p.loading.Store(int64(time.Second))
	if got := p.snapshot("books", 8).Saved; got != 0 {
		t.Errorf("with loads that have cost more than they saved, got %v", got)
	}
}

func TestProfileShowsItsMostFrequentCallersFirst(t *testing.T) {
	var p profile
	for line := range maxCallers + 2 {
		for range line + 1 {
			p.callers.Add(fmt.Sprint("a:", line))
		}
	}
	if got := fmt.Sprint(p.snapshot("books", 0).Callers); got != "[a:9 a:8 a:7 a:6 a:5 a:4 a:3 a:2]" {
		t.Errorf("got %s", got)
	}
}

func TestDetailPrefersAnObstacleToAWideDependency(t *testing.T) {
	var p profile
	p.noteSpanned("books")
	if got := p.snapshot("books", 0).Detail; !strings.HasPrefix(got, "writes anywhere in books") {
		t.Errorf("without an obstacle, got %q", got)
	}
	p.noteReading(nil, "it calls random()")
	if got := p.snapshot("books", 0).Detail; got != "it calls random()" {
		t.Errorf("with an obstacle, got %q", got)
	}
}

func TestLongSQLKeepsBothEndsAndWholeCharacters(t *testing.T) {
	got := shortened("SELECT " + strings.Repeat("é", maxSQL) + " WHERE id = ?")
	if !strings.HasPrefix(got, "SELECT é") || !strings.HasSuffix(got, "é WHERE id = ?") {
		t.Errorf("an end is lost: %s", got)
	}
	if len(got) > maxSQL+len(" … ") || !utf8.ValidString(got) {
		t.Errorf("got %d bytes, valid: %t", len(got), utf8.ValidString(got))
	}
}
