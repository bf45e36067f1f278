package fleet

import (
	"encoding/json"
	"math"
	"slices"
	"strconv"
	"strings"
)

// View is the membership at one moment. Times are Redis's, in microseconds.
type View struct {
	Now int64
	// Applied is the time of the oldest view among those that the members have last applied.
	Applied int64
	Members []string
	// Joins is the highest number that the journal has given to a member.
	Joins int64

	server    string   // the identity of the Redis that holds the roll, or ""
	cataloged Progress // the least progress of any member's catalog
	peers     []peer   // one for each of Members
	foreign   []string // fields of the roll that this protocol does not have
	found     found
}

type peer struct {
	id       string
	deadline int64
	status
}

// found is what a heartbeat found in Redis about its own member, before it changed anything.
type found struct {
	wasMember     bool   // the member was in the roll
	mark          int64  // the member's mark in Redis
	confirmedMark int64  // the highest mark that Redis had confirmed before the heartbeat
	server        string // the identity of the Redis on which the roll was last written
	intact        bool   // neither the roll nor the state was missing
}

func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64) // anything else counts as 0
	return n
}

// parseView reads the reply to a heartbeat.
func parseView(reply []string) View {
	v := View{Now: number(reply[0]), Applied: math.MaxInt64}
	v.found = found{mark: number(reply[1]), wasMember: reply[2] == "1", intact: reply[3] == "1", server: reply[4]}
	roll := map[string]string{}
	for pair := range slices.Chunk(reply[5:], 2) {
		roll[pair[0]] = pair[1]
	}
	v.server, v.Joins = roll["s:server"], number(roll["s:joins"])
	for field, value := range roll {
		kind, id, _ := strings.Cut(field, ":")
		isStatus := kind == "a" && roll["m:"+id] != ""
		switch {
		case kind == "m":
			v.add(id, value, roll["a:"+id])
		case kind != "s" && !isStatus:
			v.foreign = append(v.foreign, field)
		}
	}
	return v
}

// add adds a member to the view, from the values of its "m:" and "a:" fields in the roll.
func (v *View) add(id, times, statusJSON string) {
	deadline, applied, _ := strings.Cut(times, " ")
	p := peer{id: id, deadline: number(deadline)}
	p.Applied = number(applied)
	_ = json.Unmarshal([]byte(statusJSON), &p.status) // a member that has been put back has no status
	switch {
	case len(v.peers) == 0:
		v.cataloged = p.Catalog
	case p.Catalog.Incarnation == v.cataloged.Incarnation:
		v.cataloged.Position = min(v.cataloged.Position, p.Catalog.Position)
	default:
		v.cataloged.Position = 0
	}
	v.Members = append(v.Members, id)
	v.peers = append(v.peers, p)
	v.Applied = min(v.Applied, p.Applied)
}

// hasHeardFrom reports whether a member that is established on a database has sent a heartbeat after some time.
func (v View) hasHeardFrom(database string, after int64) bool {
	return slices.ContainsFunc(v.peers, func(p peer) bool {
		return p.EstablishedOn == database && p.deadline-Timeout.Microseconds() > after
	})
}
