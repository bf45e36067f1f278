package dbschema

import "strings"

// Object is a table or a function, by its schema and its name.
type Object struct {
	Schema, Name string
	IsRoutine    bool
}

// Table returns a table's name as package sqlscan reports it.
func (o Object) Table() string { return strings.ToLower(o.Name) }

// Version is two digests of an Object.
type Version struct {
	// Shape changes with its definition, and is the same for every role.
	Shape string
	// Facts changes with all else that this role knows of it.
	Facts string
}

// Versions returns that of everything whose change can change a query's answer.
func (s *Schema) Versions() map[Object]Version {
	versions := map[Object]Version{}
	for t := range s.all() {
		versions[Object{Schema: t.Schema, Name: t.Name}] = Version{t.shape[0], t.facts[0]}
	}
	overloads := map[Object][]string{}
	for _, named := range s.routines {
		for _, r := range named {
			if object := (Object{r.schema, r.name, true}); !r.isTrigger {
				overloads[object] = append(overloads[object], r.shape)
			}
		}
	}
	for object, shapes := range overloads {
		versions[object] = Version{Shape: digest(shapes)}
	}
	return versions
}
