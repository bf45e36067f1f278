package depend

// Need is something that writers must do for the sake of some entries. Any need has them publish their writes to
// its table.
type Need struct {
	Role    Role   `json:"role,omitempty"`
	Table   string `json:"table"`
	Column  string `json:"column,omitempty"`
	Integer bool   `json:"integer,omitempty"` // the column's values are
	Primary bool   `json:"primary,omitempty"` // the column is the whole primary key
}

// Role is the kind of a Need.
type Role byte

// The roles. The journal stores their numbers.
const (
	// ReportWrites asks for no more than that.
	ReportWrites Role = iota
	// GiveValues asks that they give the column's old and new values, or say that they do not know them.
	GiveValues
	// Decides says that the column, or with "*" any, decides which rows a query
	// returns. An update of it is then worth a SELECT to learn those values. This is
	// only a hint, and no entry holds it.
	Decides
	// GiveKeys is GiveValues for a unique column. Unless that is the primary key, a value
	// that a row loses is not worth asking for, since the entries know their rows by the primary key.
	GiveKeys
	// AnnounceKeys asks that they send the column's new values in full, for a Bloom filter.
	AnnounceKeys
)

// Reporting returns the needs that have writers publish their writes to some tables.
func Reporting(tables ...string) []Need {
	needs := make([]Need, len(tables))
	for i, table := range tables {
		needs[i] = Need{Role: ReportWrites, Table: table}
	}
	return needs
}

// Stamp says that a Need is met, unless it is zero. On memcached it is also a version.
type Stamp uint64

// MetNeed is a Need that an entry relies on.
type MetNeed struct {
	Need
	Stamp Stamp
}

// Retirement returns the change that ends the entries which rely on the need.
func (n Need) Retirement() Change {
	return Change{Table: n.Table, Aspects: ReadingAll(), Rows: []Rows{n.reliants()}}
}

func (n Need) reliants() Rows { return Rows(hash("need", n.Column) + uint64(n.Role)) }
