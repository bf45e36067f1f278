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

// Column describes one column of a table.
type Column struct {
	Name  string
	Class Class
	// Derived is true if the column can change without being assigned, as a generated column does.
	Derived bool
	// Indexed is true, on MySQL, if an index starts with the column or the primary key contains it.
	Indexed bool
	// Unkeyable is true if the database may treat two values as equal that package colkey folds to different keys.
	Unkeyable bool

	isTimeOfDay bool
	mayHoldText bool    // it is Incomparable and yet may hold text, as JSON does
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
	integerType = regexp.MustCompile(`(?i)^(tiny|small|medium|big)?int(eger|\d)?\b`)
	wholeNumber = regexp.MustCompile(`(?i)^(numeric|decimal)\(\d+,0\)`)
	textType    = regexp.MustCompile(`(?i)^(n?(var|bp)?char(acter)?|(tiny|medium|long|ci)?text|` +
		`uuid|enum|bytea|varbinary|blob)\b`)
	timeOrNumber = regexp.MustCompile(`(?i)^(date|time|interval|numeric|decimal|real|float|double|bool)`)
	// foldedCollation matches the collations under which two equal texts always have the same key in package
	// colkey.
	foldedCollation = regexp.MustCompile(`^$|_bin$|_cs$|` +
		`^[a-z0-9]+_(general|unicode|unicode_520|0900_a[is]|uca1400_a[is])(_nopad)?_ci$`)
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
	keepsText := c.Class != Incomparable || dialect == sqlscan.SQLite ||
		wholeNumber.MatchString(row.typeName) || strings.HasPrefix(row.typeName, "binary")
	c.Unkeyable = !keepsText || c.Class == Text && !foldedCollation.MatchString(row.collation)
	if c.Unkeyable || c.Derived {
		c.Class = Incomparable
	}
	isTimeOrNumber := timeOrNumber.MatchString(row.typeName) || integerType.MatchString(row.typeName)
	c.mayHoldText = c.Class == Incomparable && !isTimeOrNumber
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

// limits describes the values that a MySQL column stores unchanged. With IGNORE or outside strict mode, MySQL
// stores any other value as the nearest one that fits.
type limits struct {
	nullable bool
	// min and max bound an integer.
	min int64
	max uint64
	// length bounds a text, unless it is 0.
	length      int
	countsRunes bool
	exactLength bool
	maxRune     rune // 0 if the column holds bytes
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
		l.min, l.max = 0, 0 // the range is not worked out, so any value but 0 is read back
	}
	l.length, _ = strconv.Atoi(row.length) // 0 for a column that is not text
	l.countsRunes = strings.Contains(row.typeName, "char")
	l.exactLength = strings.HasPrefix(row.typeName, "binary")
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

// hold reports whether the column stores arg unchanged.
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
	return err != nil || n >= l.min // a value that is not an integer is not trusted as a key in any case
}

func (l *limits) holdText(text string) bool {
	length := len(text)
	if l.countsRunes {
		length = utf8.RuneCountInString(text)
	}
	outsideCharset := func(r rune) bool { return r > l.maxRune }
	encodable := l.maxRune == 0 || utf8.ValidString(text) && !strings.ContainsFunc(text, outsideCharset)
	return encodable && (length == l.length || length < l.length && !l.exactLength)
}
