package readset

// Obstacle is a reason why a query's answer is not cached.
type Obstacle string

// The obstacles. They are shown to users.
const (
	// In the SQL and what it names.
	NotASelect       Obstacle = "not a SELECT"
	NotUnderstood    Obstacle = "SQL that is not understood"
	Locking          Obstacle = "locking clause"
	ClockOrChance    Obstacle = "clock or random function"
	UnknownFunction  Obstacle = "unknown function or variable"
	NoOrdinaryTable  Obstacle = "not an ordinary table"
	PendingMigration Obstacle = "column that the table lacks"
	UnkeyableColumn  Obstacle = "key of an unknown type or collation"

	// In the way that it is sent.
	InTransaction Obstacle = "transaction"
	Streamed      Obstacle = "Rows or Row"
	OtherPool     Obstacle = "another connection pool"

	// In what the program has asked for.
	Off      Obstacle = "off"
	Bypassed Obstacle = "bypass"
	Mistake  Obstacle = "mistake in the policy"
	LeftOut  Obstacle = "table that is left out"

	// In the database and its connections.
	SchemaUnknown  Obstacle = "schema that cannot be read"
	PoolClosed     Obstacle = "closed pool"
	Replica        Obstacle = "replica"
	SessionChanged Obstacle = "changed session"
	ContextChooses Obstacle = "connection set up from the context"

	// In a handler.
	Wrote           Obstacle = "write to the database"
	NothingRead     Obstacle = "no read that the cache has seen"
	PastCallbacks   Obstacle = "SQL past GORM's callbacks"
	FailedStatement Obstacle = "statement that failed or had not ended"
	UncachedLookup  Obstacle = "lookup that was not cached"
	ContextEnded    Obstacle = "context that has ended"
	Panicked        Obstacle = "panic"

	// In its arguments and its result.
	UnknownType Obstacle = "type that cannot be stored"
	TooLarge    Obstacle = "result too large"
)

// Finding is an Obstacle, and what exactly has caused it. The zero Finding is none.
type Finding struct {
	Obstacle Obstacle
	Because  string // a clause in words for the query's author; it never holds a value from the query
}

// note sets the Finding, unless it has an obstacle already.
func (f *Finding) note(obstacle Obstacle, because string) {
	if f.Obstacle == "" {
		*f = Finding{obstacle, because}
	}
}
