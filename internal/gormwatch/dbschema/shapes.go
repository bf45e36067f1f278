package dbschema

import "strings"

// Object is a table or a function, by its schema and its name.
type Object struct {
	Schema, Name string
	IsRoutine    bool
}

// Table returns the object's name as package sqlscan reports a table's.
func (o Object) Table() string { return strings.ToLower(o.Name) }

// Version identifies the state of an Object by two digests.
type Version struct {
	// Shape changes with the object's definition, and is the same for every role.
	Shape string
	// Facts changes with everything else that this role knows of the object.
	Facts string
}

// Versions returns the Version of every table and function whose change can change a query's answer.
func (s *Schema) Versions() map[Object]Version {
	versions := map[Object]Version{}
	for t := range s.all() {
		versions[Object{Schema: t.Schema, Name: t.Name}] = Version{Shape: t.shape[0], Facts: t.facts[0]}
	}
	overloads := map[Object][]string{}
	for _, named := range s.routines {
		for _, r := range named {
			if !r.isTrigger {
				object := Object{Schema: r.schema, Name: r.name, IsRoutine: true}
				overloads[object] = append(overloads[object], r.shape)
			}
		}
	}
	for object, shapes := range overloads {
		versions[object] = Version{Shape: digest(shapes)}
	}
	return versions
}
