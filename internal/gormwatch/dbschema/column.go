package dbschema

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Column is one of a table's.
type Column struct {
	Name  string
	Class Class
	// Derived is true if it can change without being assigned, as a generated column does.
	Derived bool
	// Indexed is true, on MySQL, if an index starts with it or it is in the primary key.
	Indexed bool
	// Unkeyable is true if the database may find a row by a value that package colkey does not fold as it folds the row's.
	Unkeyable bool

	isTimeOfDay bool
	mayHoldText bool    // though it is Incomparable, as JSON is
	limits      *limits // nil if a value is stored as it is given, or refused
}

// Class says how a column's values can be compared outside the database.
type Class int

// The classes.
const (
	Incomparable Class = iota // times, floats, booleans, and types that rewrite their values
	Integer
	Text
)

var (
	integerType  = regexp.MustCompile(`(?i)^(tiny|small|medium|big)?int(eger|\d)?\b`)
	wholeNumber  = regexp.MustCompile(`(?i)^(numeric|decimal)\(\d+,0\)`)
	textType     = regexp.MustCompile(`(?i)^(n?(var|bp)?char(acter)?|(tiny|medium|long|ci)?text|uuid|enum|bytea|varbinary|blob)\b`)
	timeOrNumber = regexp.MustCompile(`(?i)^(date|time|interval|numeric|decimal|real|float|double|bool)`)
	// foldedCollation matches those that equate nothing that package colkey does not.
	foldedCollation = regexp.MustCompile(`^$|_bin$|_cs$|^[a-z0-9]+_(general|unicode|unicode_520|0900_a[is]|uca1400_a[is])(_nopad)?_ci$`)
)

// ClassOf returns the class of a column's type.
func ClassOf(dialect sqlscan.Dialect, typeName string) Class {
	switch {
	case integerType.MatchString(typeName):
		return Integer
	case dialect == sqlscan.MySQL && strings.HasPrefix(typeName, "enum"): // a value can be written by its number
		return Incomparable
	case textType.MatchString(typeName):
		return Text
	}
	return Incomparable
}

// columnRow is the fields of a row of engine.columns, after those that name the table.
type columnRow struct {
	name, typeName    string
	derived           bool
	collation, length string
	nullable, indexed bool
}

func newColumn(dialect sqlscan.Dialect, row columnRow) Column {
	c := Column{Name: row.name, Class: ClassOf(dialect, row.typeName), Derived: row.derived, Indexed: row.indexed}
	c.isTimeOfDay = row.typeName == "time" || strings.HasPrefix(row.typeName, "time(")
	// SQLite keeps a value as it is given, whatever the type is called.
	keepsText := c.Class != Incomparable || dialect == sqlscan.SQLite || wholeNumber.MatchString(row.typeName) || strings.HasPrefix(row.typeName, "binary")
	c.Unkeyable = !keepsText || c.Class == Text && !foldedCollation.MatchString(row.collation)
	if c.Unkeyable || c.Derived {
		c.Class = Incomparable
	}
	c.mayHoldText = c.Class == Incomparable && !timeOrNumber.MatchString(row.typeName) && !integerType.MatchString(row.typeName)
	if dialect == sqlscan.MySQL && keepsText {
		c.limits = newLimits(row)
	}
	return c
}

// DateReadsClock reports whether a database may read its clock to make a date of the column's
// value. MySQL does for a TIME, which has no day, and the others do for the word "now".
func (c Column) DateReadsClock(dialect sqlscan.Dialect) bool {
	if dialect == sqlscan.MySQL {
		return c.isTimeOfDay
	}
	return c.Class == Text || c.mayHoldText
}

// limits is the values that a column of MySQL stores as they are. With IGNORE or
// outside strict mode, it makes any other into the nearest of those.
type limits struct {
	nullable bool
	// min and max bound an integer.
	min int64
	max uint64
	// length bounds a text, unless it is 0.
	length      int
	countsRunes bool
	exactLength bool
	maxRune     rune // 0 if it holds bytes
}

var integerBits = map[string]int{"tiny": 8, "small": 16, "medium": 24, "": 32, "big": 64}

func newLimits(row columnRow) *limits {
	l := &limits{nullable: row.nullable, min: math.MinInt64, max: math.MaxUint64}
	if size := integerType.FindStringSubmatch(row.typeName); size != nil {
		l.max >>= 64 - integerBits[size[1]]
		l.min = 0
		if !strings.Contains(row.typeName, "unsigned") {
			l.max /= 2
			l.min = -1 - int64(l.max)
		}
	} else if wholeNumber.MatchString(row.typeName) {
		l.min, l.max = 0, 0 // read back whatever it is given
	}
	l.length, _ = strconv.Atoi(row.length) // 0 for what is no text
	l.countsRunes, l.exactLength = strings.Contains(row.typeName, "char"), strings.HasPrefix(row.typeName, "binary")
	switch charset, _, _ := strings.Cut(row.collation, "_"); charset {
	case "":
	case "utf8mb4":
		l.maxRune = utf8.MaxRune
	case "utf8", "utf8mb3":
		l.maxRune = 0xFFFF
	default:
		l.maxRune = 0x7F
	}
	return l
}

func (l *limits) hold(arg any) bool {
	text, kind := colkey.Exact(arg)
	switch {
	case kind == colkey.Null:
		return l.nullable
	case l.length > 0:
		return l.holdText(text)
	}
	if n, err := strconv.ParseUint(text, 10, 64); err == nil {
		return n <= l.max
	}
	n, err := strconv.ParseInt(text, 10, 64)
	return err != nil || n >= l.min // what is no integer is not believed in any case
}

func (l *limits) holdText(text string) bool {
	length := len(text)
	if l.countsRunes {
		length = utf8.RuneCountInString(text)
	}
	encodable := l.maxRune == 0 || utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return r > l.maxRune })
	return encodable && (length == l.length || length < l.length && !l.exactLength)
}
