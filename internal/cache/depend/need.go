package depend

// Need is something that writers must do for the sake of some entries. Whatever its role, a need makes writers
// publish their writes to its table.
type Need struct {
	Role    Role   `json:"role,omitempty"`
	Table   string `json:"table"`
	Column  string `json:"column,omitempty"`
	Integer bool   `json:"integer,omitempty"` // the column holds integers
	Primary bool   `json:"primary,omitempty"` // the column is the whole primary key
}

// Role is the kind of a Need.
type Role byte

// The roles. The journal stores their numbers.
const (
	// ReportWrites asks only that writers publish their writes to the table.
	ReportWrites Role = iota
	// GiveValues asks that writers publish the column's old and new values, or say that they do not know them.
	GiveValues
	// Decides says that the column, or any column if it is "*", decides which rows a query returns. An update of
	// such a column is worth a SELECT to learn the values that GiveValues asks for. This role is only a hint, and
	// no entry relies on it.
	Decides
	// GiveKeys is GiveValues for a unique column. Unless the column is the primary key, writers need not learn the
	// value that a row loses, since entries also depend on their rows by primary key.
	GiveKeys
	// AnnounceKeys asks that writers send a filter key for each new value of the column, for a Bloom filter.
	AnnounceKeys
)

// Reporting returns a ReportWrites need for each table.
func Reporting(tables ...string) []Need {
	needs := make([]Need, len(tables))
	for i, table := range tables {
		needs[i] = Need{Role: ReportWrites, Table: table}
	}
	return needs
}

// Stamp is nonzero if a Need is met. On memcached alone, the stamp of a ReportWrites need is also the version of
// its table.
type Stamp uint64

// MetNeed is a Need that an entry relies on.
type MetNeed struct {
	Need
	Stamp Stamp
}

// Retirement returns the change that invalidates the entries which rely on the need.
func (n Need) Retirement() Change {
	return Change{Table: n.Table, Aspects: ReadingAll(), Rows: []Rows{n.dependents()}}
}

// dependents returns the made-up set of rows that stands for the entries which rely on the need.
func (n Need) dependents() Rows { return Rows(hash("need", n.Column) + uint64(n.Role)) }
